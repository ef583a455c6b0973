"""Records as one batch."""

import importlib
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np

from recordmill.errors import did_you_mean
from recordmill.reading.decoders import Records
from recordmill.schemas.description import Varying

# PyTorch passes each tensor between processes in a shared file, which pays only for a large one.
_MOST_PIPED_BYTES = 1 << 19


def _as_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return sys.modules["torch"].from_numpy(value)
    if isinstance(value, dict):
        return _Tensors({name: _as_tensors(each) for name, each in value.items()})
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str | bytes):
        return type(value)(map(_as_tensors, value))
    return value


class _Tensors(dict[str, Any]):
    """Its small tensors go from a worker to the loop as plain bytes."""

    def __reduce__(self) -> tuple[Any, ...]:
        torch, arrays = sys.modules["torch"], {}
        for name, value in self.items():
            is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
            if is_plain and value.nbytes <= _MOST_PIPED_BYTES and value.dtype != torch.bfloat16:
                arrays[name] = value.numpy()
        return _unpiped, (dict(self) | arrays, list(arrays), torch.from_numpy)


def _unpiped(values: dict[str, Any], names: Sequence[str], from_numpy: Any) -> dict[str, Any]:
    return values | {name: from_numpy(values[name]) for name in names}


def _is_long_bytes(value: Any) -> bool:
    is_bytes = isinstance(value, list) and all(isinstance(each, bytes) for each in value)
    return is_bytes and sum(map(len, value)) > _MOST_PIPED_BYTES


def _for_the_loop(batch: _Tensors) -> tuple[Any, ...]:
    """Long bytes, such as JPEGs, go in a file without a name. A pipe would copy them four times."""
    names = [name for name, value in batch.items() if _is_long_bytes(value)]
    if not names:
        return batch.__reduce__()
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(each for name in names for each in batch[name])
            file.flush()
            shared = reduction.DupFd(file.fileno())
    except OSError:
        # The temporary folder is full.
        return batch.__reduce__()
    sizes = {name: list(map(len, batch[name])) for name in names}
    return _with_bytes, (_Tensors(batch | dict.fromkeys(names)).__reduce__(), sizes, shared)


def _with_bytes(rest: tuple[Any, ...], sizes: Mapping[str, list[int]], shared: Any) -> Any:
    make, arguments = rest
    with open(shared.detach(), "rb") as file:
        file.seek(0)
        return make(*arguments) | {name: list(map(file.read, own)) for name, own in sizes.items()}


reduction.ForkingPickler.register(_Tensors, _for_the_loop)


def _padded(arrays: Sequence[Any], fill: Any) -> Any:
    if len({each.ndim for each in arrays}) > 1:
        raise ValueError("values that differ in their number of axes cannot be padded")
    shape = np.max([each.shape for each in arrays], axis=0)
    batch = np.full((len(arrays), *shape), fill, np.result_type(*{each.dtype for each in arrays}))
    for row, each in zip(batch, arrays, strict=True):
        row[tuple(map(slice, each.shape))] = each
    return batch


def _gathered(values: Sequence[Any], varying: Varying, fill: Any) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(first, fill)
        names = dict.fromkeys(name for each in values for name in each)
        unknown = fills.keys() - names.keys()
        if unknown:
            name = min(unknown)
            raise ValueError(f"fill: the records have no '{name}'.{did_you_mean(name, names)}")
        return {
            name: _gathered([each.get(name) for each in values], varying, fills.get(name, 0))
            for name in names
        }
    if isinstance(first, tuple):
        return tuple(_gathered(own, varying, fill) for own in zip(*values, strict=True))
    if not all(hasattr(each, "__array__") or isinstance(each, int | float) for each in values):
        return list(values)
    arrays = list(map(np.asarray, values))
    if any(each.dtype.kind not in "biufc" for each in arrays):
        return [each.tolist() for each in arrays]
    if len({each.shape for each in arrays}) == 1:
        return np.stack(arrays)
    if varying == "padded":
        return _padded(arrays, fill)
    return [np.require(each, requirements=["C", "W"]) for each in arrays]


def collate(
    records: Sequence[Any],
    *,
    varying: Varying = "ragged",
    fill: float | Mapping[str, float] = 0,
    tensors: bool | None = None,
) -> Any:
    """Makes one batch of dicts or tuples, as a `DataLoader`'s `collate_fn`.

    Numbers of one shape are stacked, and text stays a list. Values whose shapes differ stay a list
    too, unless `varying` is "padded": they are then filled up at their ends with `fill`, which may
    be given by feature. The results are PyTorch's tensors if the program has imported it, and
    otherwise NumPy's arrays. `tensors=False` always gives those.
    """
    if varying not in ("padded", "ragged"):
        raise ValueError("varying must be 'padded' or 'ragged'")
    if isinstance(records, Records) and records.columns is not None:
        batch = dict(records.columns)
    else:
        batch = _gathered(list(records), varying, fill)
    if tensors:
        importlib.import_module("torch")
    return _as_tensors(batch) if tensors is not False and "torch" in sys.modules else batch
