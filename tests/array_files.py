"""A z, y, x array saved in each format by that format's own library. Each returns the path."""

import gzip

import h5py
import mrcfile
import nibabel
import numpy as np
import tensorstore
import tifffile
import zarr
from PIL import Image

CHUNKS = (8, 16, 24)


def hdf5(path, values):
    with h5py.File(path := path.with_suffix(".h5"), "w") as file:
        file.create_dataset("a/b", data=values, chunks=True, compression="gzip")
    return path


def npy(path, values):
    np.save(path := path.with_suffix(".npy"), values)
    return path


def zarr_array(path, values, chunks=CHUNKS, **options):
    zarr.create_array(path := path.with_suffix(".zarr"), data=values, chunks=chunks, **options)
    return path


def ome_zarr(path, values, axes="zyx", scale=(2, 0.5, 0.5), version=3, **more):
    group = zarr.open_group(path := path.with_suffix(".zarr"), mode="w", zarr_format=version)
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    space = {"type": "space", "unit": "micrometer"}
    levels = []
    for level, data in enumerate([values, values[..., ::2, ::2].copy()]):
        group.create_array(str(level), data=data, chunks=(*[1] * (data.ndim - 3), *CHUNKS))
        sizes = [*scale[:-2], *(size * 2**level for size in scale[-2:])]
        steps = [{"type": "scale", "scale": sizes}]
        levels.append({"path": str(level), "coordinateTransformations": steps})
    named = [{"name": axis} | kinds.get(axis, space) for axis in axes]
    described = {"multiscales": [{"axes": named, "datasets": levels}]} | more
    group.attrs.update({"ome": described} if version == 3 else described)
    return path


def _by_tensorstore(path, values, driver, **spec):
    kvstore = {"driver": "file", "path": f"{path}/"}
    spec |= {"driver": driver, "kvstore": kvstore}
    chunks = tensorstore.ChunkLayout(read_chunk_shape=[24, 16, 8, 1][: values.ndim])
    options = {"dtype": values.dtype, "shape": values.shape, "chunk_layout": chunks}
    tensorstore.open(spec, create=True, **options).result()[...] = values
    return path


def n5(path, values):
    return _by_tensorstore(path.with_suffix(".n5"), values.T, "n5")


def precomputed(path, values, **scale):
    scale |= {"resolution": [8, 8, 40], "encoding": "raw"}
    return _by_tensorstore(
        path, values.T[..., None], "neuroglancer_precomputed", scale_metadata=scale
    )


def precomputed_gz(path, values):
    """As CloudVolume leaves it on a disk."""
    for chunk in list(precomputed(path, values).glob("*/*")):
        chunk.with_name(f"{chunk.name}.gz").write_bytes(gzip.compress(chunk.read_bytes()))
        chunk.unlink()
    return path


def tiff(path, values, **options):
    tifffile.imwrite(path := path.with_suffix(".tif"), values, **options)
    return path


def pillow_tiff(path, values):
    first, *others = map(Image.fromarray, values)
    options = {"save_all": True, "append_images": others, "compression": "tiff_lzw"}
    first.save(path := path.with_suffix(".tif"), **options)
    return path


def appended_tiff(path, values):
    for plane in values:
        tiff(path, plane, append=True)
    return path.with_suffix(".tif")


def slices(path, values, name="Slice {}.png"):
    path.mkdir()
    for number, plane in enumerate(values, 1):
        Image.fromarray(plane).save(path / name.format(number))
    (path / "notes.txt").write_text("not a slice")
    return path


def nifti(path, values, suffix=".nii.gz", affine=None, kind=nibabel.Nifti1Image):
    affine = np.diag([0.7, 0.7, 2.5, 1]) if affine is None else affine
    image = kind(values.T, affine, dtype=values.dtype)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path := path.with_name(path.name + suffix))
    return path


def mrc(path, values):
    with mrcfile.new(path := path.with_suffix(".mrc")) as file:
        file.set_data(values)
        file.voxel_size = 1.1, 1.2, 1.3
    return path


ZYX = {"metadata": {"axes": "ZYX"}}
SAVERS = {
    "hdf5": hdf5,
    "npy": npy,
    "fortran": lambda path, values: npy(path, np.asfortranarray(values)),
    "zarr2": lambda path, values: zarr_array(path, values, zarr_format=2),
    "zarr3": zarr_array,
    "sharded": lambda path, values: zarr_array(path, values, shards=(16, 32, 48)),
    "ome-zarr2": lambda path, values: ome_zarr(path, values, version=2),
    "ome-zarr3": ome_zarr,
    "n5": n5,
    "precomputed": precomputed,
    "precomputed-gz": precomputed_gz,
    "imagej": lambda path, values: tiff(path, values, imagej=True, byteorder=">", **ZYX),
    "ome-tiff": lambda path, values: tiff(
        path, values, ome=True, tile=(16, 32), compression="zstd", **ZYX
    ),
    "bigtiff": lambda path, values: tiff(
        path, values, bigtiff=True, rowsperstrip=7, compression="zlib", predictor=True
    ),
    "pillow-tiff": pillow_tiff,
    "appended-tiff": appended_tiff,
    "slices": slices,
    "nii": lambda path, values: nifti(path, values, ".nii", kind=nibabel.Nifti2Image),
    "nii.gz": nifti,
    "mrc": mrc,
}
