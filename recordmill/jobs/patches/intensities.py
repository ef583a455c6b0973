"""One pass over a source's values, for what normalising and resampling must know of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError
from recordmill.formats.arrays.resampled import Ranges, blocks_of
from recordmill.formats.boxes import Box, Zyx
from recordmill.jobs.patches.choosing import scrambled
from recordmill.jobs.patches.moments import Moments
from recordmill.jobs.patches.scales import Scale
from recordmill.jobs.patches.sources import Source, is_foreground
from recordmill.schemas.patches import PatchesConfig

_PERCENTILES = 0.5, 99.5
_OWN_SAMPLE = 1 << 20
# Of foreground voxels: from all the training sources, and the bounds for each.
_POOLED_SAMPLE, _LEAST_EACH, _MOST_EACH = 10**7, 1000, 10**5


def foreground_sample_size(training_sources: int) -> int:
    return min(max(_POOLED_SAMPLE // max(training_sources, 1), _LEAST_EACH), _MOST_EACH)


class _Sample:
    """The voxels whose places have the least hashes, so that no format or chunk has a say."""

    def __init__(self, size: int, shape: Zyx, channels: int) -> None:
        self._size, self._shape = size, shape
        self._keys = np.zeros(0, np.uint64)
        self.values = np.zeros((0, channels))

    def add(self, box: Box, values: NDArray[Any], among: NDArray[np.bool_] | None = None) -> None:
        _, height, width = self._shape
        z, y, x = (np.arange(start, stop) for start, stop in zip(*box, strict=True))
        in_plane = y[:, None] * width + x
        # Plane by plane, which keeps the hashes in the processor's cache.
        keys, picked = [self._keys], [self.values]
        limit = self._keys[-1] if len(self._keys) == self._size else np.iinfo(np.uint64).max
        for at, plane in enumerate(values):
            chosen = np.s_[...] if among is None else among[at]
            own = scrambled(in_plane[chosen].ravel() + z[at] * height * width, 0)
            is_low = own <= limit
            keys.append(own[is_low])
            picked.append(plane[chosen].reshape(-1, values.shape[3])[is_low])
        all_keys = np.concatenate(keys)
        order = all_keys.argsort()[: self._size]
        self._keys, self.values = all_keys[order], np.concatenate(picked)[order]


def _rounded(values: Sequence[float]) -> Scale:
    """The last digits depend on the order of the sums."""
    return Scale(*(float(f"{value:.9g}") for value in values))


def _own_scale(method: str, moments: Moments, sample: _Sample, at: int, place: str) -> Scale:
    count, mean, squares = moments.rows[:3, at].tolist()
    finite = sample.values[np.isfinite(sample.values[:, at]), at]
    if method == "zscore" and count:
        return _rounded([mean, math.sqrt(squares / count)])
    if method == "percentile" and len(finite):
        least, most = np.percentile(finite, _PERCENTILES).tolist()
        if least == most:
            # Nearly all of it has one value, and clipping would erase the rest.
            least, most = moments.rows[3:, at].tolist()
        return _rounded([least, most - least, least, most])
    if method in ("zscore", "percentile"):
        raise InputError(place, f"its channel {at} has no finite value.", "Check the file.")
    return Scale()


def survey_values(source: Source, sample_size: int, config: PatchesConfig) -> NDArray[np.float32]:
    """Gives the source its ranges, and the scales that are its own.

    Returns up to `sample_size` voxels of its foreground, or of all of it if it has no mask.
    """
    channels, place = len(source.channels), str(source.images[0])
    needs_moments = not {"zscore", "percentile"}.isdisjoint(source.methods)
    moments, sample = Moments(channels), _Sample(_OWN_SAMPLE, source.own_shape, channels)
    foreground = _Sample(sample_size, source.own_shape, channels)
    source.ranges = Ranges(source.resampling, channels) if source.resampling else None
    dtype = np.result_type(*(each.dtype for each in source.images))
    must_read = source.ranges or needs_moments or sample_size
    for block in blocks_of(source.images[0], source.own_region) if must_read else ():
        values = source.read_own_image(block, dtype)
        if source.ranges:
            source.ranges.add(block, values, place)
        if needs_moments:
            moments.add(np.ascontiguousarray(values.reshape(-1, channels).T))
        if "percentile" in source.methods:
            sample.add(block, values)
        if sample_size and source.mask:
            mask = source.read_own_mask(block, config, source.mask_dtype(config))
            foreground.add(block, values, is_foreground(mask, config))
        elif sample_size:
            foreground.add(block, values)
    source.scales = [
        _own_scale(method, moments, sample, at, place) for at, method in enumerate(source.methods)
    ]
    return foreground.values.astype(np.float32)


def fit_ct(samples: Sequence[NDArray[np.float32]], channel: int) -> Scale:
    """Each source that has any foreground counts alike, as in nnU-Net."""
    columns = [each[np.isfinite(each[:, channel]), channel] for each in samples]
    columns = [each for each in columns if len(each)]
    if not columns:
        raise RecordmillError(
            "--normalize ct is fitted on the foreground of the training masks, and they have none. "
            "Check the masks, or use zscore or percentile. Nothing was written."
        )
    size = max(map(len, columns))
    pooled = np.concatenate([np.resize(each, size) for each in columns])
    least, most = np.percentile(pooled, _PERCENTILES).tolist()
    if least == most:
        raise RecordmillError(
            f"The training foreground has the value {least:g} throughout, so --normalize ct would "
            "clip every voxel to that. Use zscore or percentile. Nothing was written."
        )
    return _rounded([pooled.mean(dtype=np.float64), pooled.std(dtype=np.float64), least, most])
