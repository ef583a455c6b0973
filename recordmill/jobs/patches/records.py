"""A patch as a record, in the layout that `build` gives arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.arrays.sweep import Origins
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.formats.tfrecord.wire import entry_head, field_head, int64_entry, varint
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.description import SHAPE_SUFFIX, Feature, Features
from recordmill.schemas.example import Example
from recordmill.schemas.patches import PatchesConfig

Encode = Callable[[Sequence[int], NDArray[Any], NDArray[Any] | None], bytes]
NAMES = ("image", "mask", "origin", "spacing", "name", "extent", "affine")

_AFFINE_HEAD = int64_entry("affine" + SHAPE_SUFFIX, (4, 4)) + entry_head("affine", "raw", 4 * 4 * 8)


class Voxel(NamedTuple):
    dtype: str
    channels: int


def patch_features(
    config: PatchesConfig, image: Voxel, mask: Voxel | None, *, has_affine: bool
) -> Features:
    """A slice has no axis for z, but its origin and its spacing have one."""
    shape, count = config.size_zyx[config.size_zyx[0] == 1 :], len(config.patch_size)
    features = {"image": Feature.of(image.dtype, (*shape, image.channels))}
    if mask:
        features["mask"] = Feature.of(mask.dtype, (*shape, mask.channels))
    features["origin"] = Feature.of("int64", (count,))
    features["spacing"] = Feature.of("float64", (count,))
    features["name"] = Feature.of("text", ())
    if config.pad:
        features["extent"] = Feature.of("int64", (count,))
    if has_affine:
        features["affine"] = Feature.of("float64", (4, 4))
    return features


def _shape(feature: Feature) -> list[int]:
    return [size or 0 for size in feature.shape or ()]


@dataclass(frozen=True)
class Layout:
    """The arrays come first, so that they lie at the same place in every record."""

    features: Features

    @functools.cached_property
    def image_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.features["image"].dtype)

    @functools.cached_property
    def mask_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.features["mask"].dtype)

    @functools.cached_property
    def _arrays(self) -> dict[str, tuple[bytes, int]]:
        """Returns the bytes before each one's values, and their number."""
        arrays = {}
        for name in (name for name in NAMES[:2] if name in self.features):
            feature = self.features[name]
            size = math.prod(_shape(feature)) * np.dtype(feature.dtype).itemsize
            head = int64_entry(name + SHAPE_SUFFIX, _shape(feature))
            is_listed = feature.stored == "int64_list"
            arrays[name] = (
                head + (b"" if is_listed else entry_head(name, feature.stored, size)),
                size,
            )
        return arrays

    @property
    def array_bytes(self) -> int:
        return sum(len(head) + size for head, size in self._arrays.values())

    @functools.cached_property
    def _has_lists(self) -> bool:
        """Whole numbers of 64 bits are stored in as few bytes as each needs."""
        return any(self.features[name].stored == "int64_list" for name in self._arrays)

    def _values(self, name: str, array: NDArray[Any]) -> list[Any]:
        if self.features[name].stored != "int64_list":
            return [
                array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view(np.uint8)
            ]
        if array.min() < 0 or array.max() > 127:
            return [int64_entry(name, array.ravel().tolist())]
        return [entry_head(name, "int64_list", array.size), array.astype(np.uint8).reshape(-1)]

    def _of_source(self, source: Source, config: PatchesConfig) -> bytes:
        count, name = len(config.patch_size), source.name.encode()
        spacing = np.array(source.spacing[-count:], "<f8").tobytes()
        extent = int64_entry("extent", source.extent(config)[-count:]) if config.pad else b""
        heads = (
            entry_head("name", "bytes_list", len(name)),
            entry_head("spacing", "raw", len(spacing)),
        )
        return heads[0] + name + heads[1] + spacing + extent

    def _affine_entries(self, affine: NDArray[np.float64] | None, origin: Sequence[int]) -> bytes:
        """A source without a position has NaN."""
        if "affine" not in self.features:
            return b""
        own = np.full((4, 4), np.nan, "<f8")
        if affine is not None:
            own[:] = affine
            own[:, 3] += (affine[:, :3] * origin).sum(axis=1)
        return _AFFINE_HEAD + own.tobytes()

    def encoder(self, source: Source, config: PatchesConfig) -> Encode:
        of_source, count = self._of_source(source, config), len(config.patch_size)
        affine = source.affine(config)
        origin_head = functools.cache(functools.partial(entry_head, "origin", "int64_list"))

        def encode(origin: Sequence[int], image: NDArray[Any], mask: NDArray[Any] | None) -> bytes:
            pieces = [self._arrays["image"][0], *self._values("image", image)]
            if mask is not None:
                pieces += self._arrays["mask"][0], *self._values("mask", mask)
            numbers = b"".join(map(varint, origin[-count:]))
            pieces += origin_head(len(numbers)), numbers, of_source
            pieces.append(self._affine_entries(affine, origin))
            return b"".join([field_head(1, sum(map(len, pieces))), *pieces])

        return encode

    def sizes(
        self, source: Source, origins: Origins, config: PatchesConfig
    ) -> NDArray[np.int64] | None:
        if self._has_lists:
            return None
        own = origins[:, -len(config.patch_size) :].astype(np.int64)
        lengths = (
            np.sum([own >= 1 << shift for shift in range(7, 63, 7)], axis=(0, 2)) + own.shape[1]
        )
        fixed = self.array_bytes + len(self._of_source(source, config))
        fixed += len(self._affine_entries(None, ()))
        bodies = (fixed + len(entry_head("origin", "int64_list", n)) + n for n in range(28))
        return np.asarray(np.take([len(field_head(1, body)) + body for body in bodies], lengths))

    def arrays(self, payload: Bytes) -> list[NDArray[Any]]:
        """Returns the image and any mask without their padding, as (voxels, channels)."""
        is_padded, arrays = "extent" in self.features, []
        stored: Any = (
            Example.FromString(payload).features.feature if self._has_lists or is_padded else {}
        )
        offset = next(at for at in range(1, 11) if payload[at] < 0x80) + 1
        for name, (head, size) in self._arrays.items():
            feature, shape = self.features[name], _shape(self.features[name])
            dtype = np.dtype(feature.dtype).newbyteorder("<")
            if feature.stored == "int64_list":
                values = np.array(stored[name].int64_list.value, np.int64)
            elif self._has_lists:
                lists = (
                    stored[name].float_list.SerializeToString() or stored[name].bytes_list.value[0]
                )
                values = np.frombuffer(lists[-size:], dtype)
            else:
                values = np.frombuffer(payload, dtype, math.prod(shape), offset + len(head))
            offset += len(head) + size
            if is_padded:
                extent = list(stored["extent"].int64_list.value)[1 - len(shape) :]
                values = values.reshape(shape)[tuple(map(slice, extent))]
            arrays.append(values.reshape(-1, shape[-1]))
        return arrays
