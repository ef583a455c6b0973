"""The models, as windows of a stack of grids, with any maps and wells that the user has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from recordmill.errors import InputError, Reject
from recordmill.formats.arrays import holds_an_array
from recordmill.formats.files import stat_input
from recordmill.formats.stacks import Stack, in_memory
from recordmill.jobs.facies.conditions import has_code
from recordmill.jobs.facies.gslib import read_gslib
from recordmill.schemas.facies import FaciesConfig
from recordmill.schemas.pyramids import is_side
from recordmill.schemas.volumes import Volume

GENERATED_MAPS = 8
# What a worker holds while it converts one model: the blur's arrays, and copies of each record.
_BYTES_PER_CELL, _BYTES_PER_MAP_CELL = 40, 12


def is_text(source: str | Volume) -> bool:
    return isinstance(source, str) and not holds_an_array(source)


def _open_grids(config: FaciesConfig) -> Stack:
    source = config.models
    if is_text(source):
        return in_memory(stat_input(str(source)), read_gslib(str(source), config))
    stack = Stack.open(source, config.max_block_mb)
    if len(stack.shape) == 2:
        if stack.bytes > config.max_block_mb * 10**6:
            reason = (
                f"its grid takes {stack.bytes / 1e6:,.0f} MB; the limit is {config.max_block_mb:,}."
            )
            raise InputError(str(stack), reason, "Cut it into several, or raise --max_block_mb.")
        return in_memory(stack.files[0], np.concatenate(list(stack.slabs()))[None])
    if len(stack.shape) < 3 or stack.shape[1:-2] not in ((), (1,)):
        raise InputError(str(stack), f"its shape is {stack.shape}.", "Save it as (N, H, W).")
    return stack


@dataclass(frozen=True)
class Models:
    """Numbered grid by grid, and within a grid row by row."""

    grids: Stack
    side: int
    stride: int
    maps: Stack | None = None
    wells: Stack | None = None

    @classmethod
    def open(cls, config: FaciesConfig) -> "Models":
        grids = _open_grids(config)
        height, width = grids.shape[-2:]
        side = config.resolution or width
        if (
            min(height, width) < side
            or not is_side(side)
            or (height != width and not config.resolution)
        ):
            remedy = "Cut windows that fit, with a --resolution that is a power of two."
            raise InputError(str(grids), f"its grids are {width} x {height}.", remedy)
        maps, wells = (
            Stack.open(each, config.max_block_mb) if each else None
            for each in (config.prob_maps, config.wells)
        )
        models = cls(grids, side, config.stride or side, maps, wells)
        count = models.__len__()
        if count > config.max_models:
            reason = f"it gives {count:,} models, over the limit of {config.max_models:,}."
            raise InputError(str(grids), reason, "Take a longer --stride, or raise --max_models.")
        cells = len(models) * side**2
        if cells > config.max_cells:
            reason = (
                f"its models have {cells:,} cells in all, over the limit of {config.max_cells:,}."
            )
            raise InputError(str(grids), reason, "Take a longer --stride, or raise --max_cells.")
        block_mb = side**2 * (_BYTES_PER_CELL + _BYTES_PER_MAP_CELL * models.maps_each) / 1e6
        if (block_mb) > config.max_block_mb:
            reason = (
                f"a model of side {side:,} and its maps take {block_mb:,.0f} MB; the limit is "
                f"{config.max_block_mb:,}."
            )
            raise InputError(
                str(grids), reason, "Cut windows with --resolution, or raise --max_block_mb."
            )
        for stack in filter(None, (maps, wells)):
            shapes = [
                (len(models), *per_model, side, side)
                for per_model in ((), (1,), (models.maps_each,))
            ]
            if stack.shape not in shapes or not stack.bytes:
                reason = (
                    f"its shape is {stack.shape}, but the models call for {shapes[0]} or "
                    f"{shapes[2]}."
                )
                raise InputError(
                    str(stack), reason, "Give them in the models' order, without flips."
                )
        return models

    def _windows(self, grid: NDArray[Any]) -> NDArray[Any]:
        every = sliding_window_view(grid.reshape(self.grids.shape[-2:]), (self.side, self.side))
        return every[:: self.stride, :: self.stride]

    @property
    def _across(self) -> tuple[int, int]:
        rows, columns = ((size - self.side) // self.stride + 1 for size in self.grids.shape[-2:])
        return rows, columns

    def __len__(self) -> int:
        return len(self.grids) * self._across[0] * self._across[1]

    @property
    def stacks(self) -> list[Stack]:
        return [stack for stack in (self.grids, self.maps, self.wells) if stack]

    @property
    def maps_each(self) -> int:
        if self.maps is None:
            return GENERATED_MAPS
        return self.maps.shape[1] if len(self.maps.shape) == 4 else 1

    @property
    def overlap(self) -> bool:
        """Whether some windows have cells in common."""
        return self.stride < self.side and len(self) > len(self.grids)

    def places(self, numbers: Sequence[int] | NDArray[np.intp]) -> tuple[NDArray[np.intp], ...]:
        """Returns each model's grid, and its row and column among the windows of that."""
        return np.unravel_index(numbers, (len(self.grids), *self._across))

    def read(self, numbers: Sequence[int]) -> list[NDArray[Any]]:
        grids, rows, columns = self.places(numbers)
        places = zip(self.grids.rows(grids.tolist()), rows, columns, strict=True)
        return [self._windows(grid)[row, column] for grid, row, column in places]

    def survey(self, config: FaciesConfig) -> tuple[NDArray[np.float64], dict[int, Reject]]:
        """Reads everything once. Returns each model's share of mud, and the rejects by number."""
        mud, rejects = [], {}
        for number, model in enumerate(self.in_order()):
            is_mud, is_channel, is_levee = (has_code(model, code) for code in config.codes)
            mud.append(np.count_nonzero(is_mud) / model.size)
            is_known = is_mud | is_channel | is_levee
            if not is_known.all():
                code = model[~is_known][0].item()
                reason = f"it has the code {code}, which is not mud, channel or levee."
                remedy = "Check --codes. If it marks cells without data, fill or crop them."
                rejects[number] = Reject(f"{self.grids}[{number}]", reason, remedy)
        if not any(mud) and not rejects and "codes" not in config.model_fields_set:
            reason = "no cell has the code 0, which stands for mud, so its codes may start at 1."
            remedy = "Give those of mud, channel and levee with --codes, such as 1,2,3."
            raise InputError(str(self.grids), reason, remedy)
        checks = (
            (self.maps, "probabilities from 0 to 1", lambda row: (abs(row - 0.5) < 0.51).all()),
            (self.wells, "the well codes 0, 1 and 2", lambda row: np.isin(row, (0, 1, 2)).all()),
        )
        for stack, wanted, is_right in checks:
            for number, row in enumerate(
                row for slab in (stack.slabs() if stack else ()) for row in slab
            ):
                if not is_right(row):
                    reason = f"it has values other than {wanted}."
                    rejects.setdefault(number, Reject(f"{stack}[{number}]", reason, "Mend them."))
        return np.array(mud), rejects

    def each_grid(self) -> Iterator[NDArray[Any]]:
        for slab in self.grids.slabs():
            yield from slab.reshape(-1, *self.grids.shape[-2:])

    def in_order(self) -> Iterator[NDArray[Any]]:
        for grid in self.each_grid():
            for row in self._windows(grid):
                yield from row
