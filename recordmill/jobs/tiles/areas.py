"""Which part of a slide its regions leave to be cut, and the class of each tile there."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, some_of
from recordmill.formats.regions import DERIVED, Region, Role, import_shapely, read_regions
from recordmill.formats.slide import Slide
from recordmill.schemas.tiles import TilesConfig
from recordmill.storage import FileInfo

# A stroke that strays over the edge is no sign of a wrong scale.
_MOST_OVERHANG = 0.1
_ROUNDING = 1e-9
_OFF = "Regions reach over the edge of their slide by over a tenth, and end there."
_FRAMES = (
    "TMA cores, Region* and the layers of an analysis are passed over, since the file has "
    "annotations."
)
_NO_AREA = "Points, lines and rulers enclose nothing, and are passed over."
_DETECTIONS = "Cells and other detections are passed over. Only annotations are regions."
_WHOLE = "Slides without a region that counts are cut whole."

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Area:
    config: TilesConfig
    counted: Sequence[Region]
    """The smallest first."""
    artifacts: Sequence[Region]
    classes: list[str]
    """All that the file has."""
    warnings: list[tuple[str, str]]
    """Each with the regions that it concerns, if not all."""

    @functools.cached_property
    def _within(self) -> Any:
        """None for the whole slide."""
        is_bounded = self.counted and self.config.roi_method != "outside"
        return _united(self.counted) if is_bounded else None

    @functools.cached_property
    def _without(self) -> Any:
        is_outside = self.config.roi_method == "outside"
        return _united([*self.artifacts, *(self.counted if is_outside else ())])

    @functools.cached_property
    def _tree(self) -> Any:
        return import_shapely().STRtree([each.shape for each in self.counted])

    def holds(self, xs: Numbers, ys: Numbers, span: int) -> NDArray[np.bool_]:
        """Tells for each of a block's corners whether its tile is wanted."""
        shapely, least = import_shapely(), self.config.roi_filter_method
        if isinstance(least, str):
            centres = xs + span // 2, ys + span // 2
            is_within = self._within is None or shapely.intersects_xy(self._within, *centres)
            return np.asarray(is_within & ~shapely.intersects_xy(self._without, *centres))
        wanted = shapely.box(xs.min(), ys.min(), xs.max() + span, ys.max() + span)
        if self._within is not None:
            if not self._within.intersects(wanted):
                return np.zeros(xs.shape, bool)
            wanted = wanted.intersection(self._within)
        tiles = shapely.box(xs, ys, xs + span, ys + span)
        areas = shapely.area(shapely.intersection(tiles, wanted.difference(self._without)))
        return np.asarray(areas >= least * span**2 * (1 - _ROUNDING))

    def label(self, x: int, y: int, span: int) -> str:
        """That of the smallest region at the centre, or by area of the class that covers most."""
        shapely = import_shapely()
        if self.config.roi_filter_method == "center":
            found = self._tree.query(shapely.Point(x + span // 2, y + span // 2), "intersects")
            return self.counted[found.min()].label if len(found) else ""
        tile, covered = shapely.box(x, y, x + span, y + span), Counter[str]()
        for region in (self.counted[at] for at in sorted(self._tree.query(tile, "intersects"))):
            covered[region.label] += round(region.shape.intersection(tile).area)
        return max(covered, key=lambda label: min(covered[label], span**2), default="")


def _united(regions: Sequence[Region]) -> Any:
    shapely = import_shapely()
    shape = shapely.union_all([each.shape for each in regions])
    shapely.prepare(shape)
    return shape


def flagged_class(label: str, names: Sequence[str]) -> str | None:
    """Returns the name that is this class, or else the nearest class from which it is derived."""
    spelt = {name.casefold(): name for name in names}
    parts = label.casefold().split(DERIVED)
    for count in range(len(parts), 0, -1):
        ancestor = DERIVED.join(parts[:count])
        if ancestor in spelt:
            return spelt[ancestor]
    return None


def _is_left_out(region: Region, config: TilesConfig) -> bool:
    if region.role is Role.ABSENT or flagged_class(region.label, config.artifact_labels):
        return True
    # Asking for Tumor is not asking for "Tumor: Ignore*".
    asked_for = flagged_class(region.label, config.roi_classes) or ""
    return region.role is Role.IGNORED and "*" not in asked_for


def _counted(regions: Sequence[Region], config: TilesConfig) -> list[Region]:
    """With --roi_classes, spells each class as the flag does."""
    if not config.roi_classes:
        return [each for each in regions if each.role is not Role.FRAME] or list(regions)
    flagged = ((each, flagged_class(each.label, config.roi_classes)) for each in regions)
    return [each._replace(label=name) for each, name in flagged if name]


def _check_on_slide(file: FileInfo, regions: Sequence[Region], slide: Slide) -> None:
    """A region that misses the slide shows that all are at another scale, or another slide's."""
    canvas = import_shapely().box(0, 0, slide.width, slide.height)
    off = [each.name for each in regions if not each.shape.intersects(canvas)]
    if off:
        reason = (
            f"{'all' if len(off) == len(regions) else 'some'} of its regions ({some_of(off)}) lie "
            f"off the slide, which is {slide.width:,} x {slide.height:,} pixels."
        )
        remedy = "Give this slide's regions, in full-size pixels, and delete any stray one."
        raise InputError(file.path, reason, remedy)


# A worker keeps a slide open from one share to the next.
@functools.lru_cache(maxsize=4)
def read_area(file: FileInfo, slide: Slide, config: TilesConfig) -> Area:
    shapely = import_shapely()
    named_classes = [*config.roi_classes, *config.artifact_labels]
    drawing = read_regions(file.path, config.max_text_mb, named_classes)
    origin = slide.origin if drawing.starts_at_the_scan else (0, 0)
    regions = [
        each._replace(shape=shapely.transform(each.shape, lambda points: points + origin))
        for each in drawing.regions
        if each.shape.area
    ]
    regions.sort(key=lambda each: each.shape.area)
    classes = sorted({each.label for each in regions})
    artifacts = [each for each in regions if _is_left_out(each, config)]
    others = [each for each in regions if not _is_left_out(each, config)]
    counted = _counted(others, config)
    if not counted and (config.roi_method == "inside" or (config.roi_method == "auto" and others)):
        raise _without_regions(file, classes, drawing.detections, config)
    # The grid of a TMA may reach beyond the slide, where its cores are marked as missing.
    drawn = [each for each in [*counted, *artifacts] if each.role is not Role.ABSENT]
    _check_on_slide(file, drawn, slide)

    canvas = shapely.box(0, 0, slide.width, slide.height)
    overhanging = [
        each.name
        for each in drawn
        if each.shape.difference(canvas).area > _MOST_OVERHANG * each.shape.area
    ]
    flat = [each.name for each in drawing.regions if not each.shape.area]
    warnings = []
    if overhanging:
        warnings.append((_OFF, some_of(overhanging)))
    if flat:
        warnings.append((_NO_AREA, some_of(flat)))
    if drawing.detections:
        warnings.append((_DETECTIONS, ""))
    if not config.roi_classes and len(counted) < len(others):
        warnings.append((_FRAMES, ""))
    if not counted:
        warnings.append((_WHOLE, ""))
    return Area(config, counted, artifacts, classes, warnings)


def _without_regions(
    file: FileInfo, classes: Sequence[str], detections: int, config: TilesConfig
) -> InputError:
    if config.roi_classes and classes:
        reason = (
            f"it has no region of the class {' or '.join(config.roi_classes)}, only of "
            f"{some_of(classes, 10)}."
        )
        return InputError(file.path, reason, "Widen --roi_classes, or leave the slide out.")
    only = ""
    if classes:
        only = ", only such as mark what to leave out"
    elif detections:
        only = ", only detections"
    remedy = "Draw one, or pass --roi_method auto to cut such slides whole."
    return InputError(file.path, f"it has no region with an area{only}.", remedy)
