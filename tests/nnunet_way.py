"""What nnU-Net's resampling gives, from SciPy's functions on whole volumes."""

import numpy as np
from scipy import ndimage


def _zoomed(values, shape, order):
    factors = np.divide(shape, values.shape)
    zoomed = ndimage.zoom(
        values.astype(float), factors, order=order, mode="nearest", grid_mode=True
    )
    return zoomed.clip(values.min(), values.max())


def _classes(mask, shape):
    ids = np.unique(mask)
    scores = np.stack([_zoomed(mask == each, shape, 1) for each in ids])
    scores += 1e-9 * (ids.reshape(-1, *[1] * mask.ndim) == _zoomed(mask, shape, 0))
    return ids[scores.round(11).argmax(axis=0)]


def resampled(values, old, new, coarse_axis=None, is_mask=False):
    shape = [round(a / b * side) for a, b, side in zip(old, new, values.shape, strict=True)]
    resize = _classes if is_mask else lambda values, shape: _zoomed(values, shape, 3)
    if coarse_axis is None:
        return resize(values, shape)
    planes, count = np.moveaxis(values, coarse_axis, 0), shape.pop(coarse_axis)
    nearest = ndimage.map_coordinates(
        np.arange(len(planes)),
        [len(planes) / count * (np.arange(count) + 0.5) - 0.5],
        order=0,
        mode="nearest",
    )
    return np.stack([resize(planes[at], shape) for at in nearest], coarse_axis)
