"""The array reader, against files that each format's own library wrote."""

import pickle
import struct

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from recordmill import RecordmillError, Sample, UsageError, open_array
from recordmill.formats.arrays import raw, sweep
from recordmill.formats.boxes import Box
from tests import array_files as save
from tests.array_files import SAVERS
from tests.helpers import flip, read_levels

RNG = np.random.default_rng(0)
VOLUME = RNG.integers(0, 60_000, (12, 37, 50), np.uint16)
CZYX = RNG.integers(0, 60_000, (5, 6, 37, 50), np.uint16)


def refusal(path, axes=None):
    with pytest.raises(RecordmillError) as caught:
        open_array(path, axes).read()
    return str(caught.value)


@pytest.mark.parametrize("form", SAVERS)
def test_any_box_of_any_format(form, tmp_path):
    path = SAVERS[form](tmp_path / "v", VOLUME)
    try:
        array = open_array(path)
    except RecordmillError as error:
        assert "does not say which axis" in str(error)  # noqa: PT017
        assert (
            form in ("hdf5", "npy", "fortran", "zarr2", "zarr3", "sharded", "n5") or "tiff" in form
        )
        array = open_array(path, "xyz" if form == "n5" else "zyx")
    assert (array.shape, array.dtype, array.axes) == ((*VOLUME.shape, 1), np.uint16, "zyxc")
    assert np.array_equal(array.read()[..., 0], VOLUME)
    sent = pickle.dumps(array)
    assert len(sent) < 2000
    array, rng = pickle.loads(sent), np.random.default_rng(1)
    for _ in range(20):
        start = rng.integers(0, VOLUME.shape)
        box = Box(tuple(start), tuple(rng.integers(start, VOLUME.shape) + 1))
        assert np.array_equal(array.read(*box)[..., 0], VOLUME[box.slices()])


@pytest.mark.parametrize(
    ("form", "spacing", "unit"),
    [
        ("ome-zarr2", (2, 0.5, 0.5), "um"),
        ("precomputed", (40, 8, 8), "nm"),
        ("nii.gz", (2.5, 0.7, 0.7), "mm"),
        ("mrc", (1.3, 1.2, 1.1), "angstrom"),
        ("slices", (np.nan,) * 3, ""),
    ],
)
def test_spacing(form, spacing, unit, tmp_path):
    array = open_array(SAVERS[form](tmp_path / "v", VOLUME))
    assert (array.spacing, array.unit) == (pytest.approx(spacing, nan_ok=True), unit)


def test_channels_come_last_whatever_their_place(tmp_path):
    names, zcyx = list("abcde"), CZYX.swapaxes(0, 1)
    omero = {"channels": [{"label": name} for name in names]}
    ome = {"axes": "CZYX", "Channel": {"Name": names}, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    ome |= {"PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}
    imagej = {"axes": "ZCYX", "spacing": 2, "unit": "micron"}
    paths = [
        save.ome_zarr(tmp_path / "a", CZYX[None], "tczyx", (1, 1, 2, 0.5, 0.5), omero=omero),
        save.tiff(tmp_path / "b", CZYX, ome=True, metadata=ome, compression="zlib"),
        save.tiff(tmp_path / "c", zcyx, imagej=True, metadata=imagej, resolution=(2, 2)),
    ]
    for path in paths:
        array = open_array(path)
        assert np.array_equal(array.read(), np.moveaxis(CZYX, 0, 3))
        assert np.array_equal(
            array.read((1, 2, 3, 2), (4, 9, 9, 4))[..., 1], CZYX[3, 1:4, 2:9, 3:9]
        )
        assert (array.spacing, array.unit) == ((2, 0.5, 0.5), "um")
        assert array.channel_names == (() if path.stem == "c" else tuple(names))
    for level in (f"{paths[0]}:1", paths[0] / "1"):
        assert (open_array(level).shape, open_array(level).spacing) == ((6, 19, 25, 5), (2, 1, 1))
    path = save.npy(tmp_path / "d", zcyx)
    assert "czyx" in refusal(path)
    assert np.array_equal(open_array(path, "Z,C,Y,X").read(), np.moveaxis(CZYX, 0, 3))
    assert "a letter for each axis" in refusal(path, "zyx")
    with pytest.raises(UsageError, match="not within"):
        array.read((0, 0, 0), (7, 1, 1))


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"tile": (16, 16)}])
def test_samples_within_a_tiffs_pages(planar, options, tmp_path):
    values = np.moveaxis(CZYX[:3], 0, 3 if planar == "contig" else 1)
    path = save.tiff(tmp_path / "v", values, photometric="rgb", planarconfig=planar, **options)
    array = open_array(path, "zyxc" if planar == "contig" else "zcyx")
    assert np.array_equal(array.read((1, 5, 7)), np.moveaxis(CZYX[:3], 0, 3)[1:, 5:, 7:])


def test_time_is_never_taken_for_depth_unasked(tmp_path):
    path = save.tiff(tmp_path / "v", VOLUME, imagej=True, metadata={"axes": "TYX"})
    assert "12 time points" in (error := refusal(path))
    assert "axes= zyx" in error
    assert open_array(path, "zyx").shape[0] == 12


def test_a_file_of_several_arrays_lists_them(tmp_path):
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file["raw"], file["labels/cells"] = VOLUME[0], VOLUME[1]
    group = zarr.open_group(tmp_path / "v.zarr", mode="w")
    group["raw"], group["labels/cells"] = VOLUME[:2]
    for path in (tmp_path / "v.h5", tmp_path / "v.zarr"):
        assert "labels/cells, raw" in refusal(path)
        assert "Did you mean raw?" in refusal(f"{path}:rawe")
        assert np.array_equal(Sample(path).open_array("labels/cells").read()[0, ..., 0], VOLUME[1])
    with tifffile.TiffWriter(tmp_path / "v.tif", ome=True) as writer:
        for values in (VOLUME, VOLUME[:5, :20]):
            writer.write(values, metadata={"axes": "ZYX"})
    assert "several images: 0, 1" in refusal(tmp_path / "v.tif")
    assert open_array(f"{tmp_path}/v.tif:1").shape == (5, 20, 50, 1)


def test_faults_in_a_folder_of_slices_are_named(tmp_path):
    folder = save.slices(tmp_path / "v", VOLUME)
    (folder / "Slice 7.png").rename(folder / "mask7.png")
    assert "several stacks: slice *.png, mask*.png" in refusal(folder)
    assert "slice 7 is missing, between Slice 6.png and" in refusal(f"{folder}:slice *.png")
    (folder / "mask7.png").unlink()
    Image.fromarray(VOLUME[6, 1:]).save(folder / "Slice 7.png")
    assert "Slice 7.png is uint16 of shape (36, 50, 1)" in refusal(folder)
    Image.fromarray(VOLUME[6]).save(folder / "Slice 7.png")
    flip(folder / "Slice 9.png", 300)
    assert "Slice 9.png: it is cut off or damaged" in refusal(folder)
    Image.fromarray(VOLUME[6]).save(folder / "Slice 07.png")
    assert "have the same place" in refusal(folder)


@pytest.mark.parametrize(
    ("form", "file", "named"),
    [
        ("zarr2", "1.1.1", "1.1.1"),
        ("zarr3", "c/1/1/1", "c/1/1/1"),
        ("sharded", "c/0/1/0", "c/0/1/0"),
        ("n5", "1/1/1", "1/1/1"),
        ("precomputed", "8_8_40/0-24_0-16_0-8", "0-24_0-16_0-8"),
        ("precomputed-gz", "8_8_40/0-24_0-16_0-8.gz", "0-24_0-16_0-8.gz"),
    ],
)
def test_a_damaged_chunk_is_named(form, file, named, tmp_path):
    path = SAVERS[form](tmp_path / "v", VOLUME)
    (path / file).write_bytes((path / file).read_bytes()[:99])
    assert named in refusal(path, "xyz" if form == "n5" else None if "pre" in form else "zyx")


@pytest.mark.parametrize(
    "form",
    [name for name in SAVERS if "tiff" in name] + ["imagej", "nii", "nii.gz", "mrc", "npy", "hdf5"],
)
@pytest.mark.parametrize("share", [0.3, 0.62, 0.9])
def test_a_cut_file_is_never_a_shorter_volume(form, share, tmp_path):
    path = SAVERS[form](tmp_path / "v", VOLUME)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    error = refusal(path, "xyz" if "nii" in form else "zyx")
    assert any(words in error for words in ("cut off", "damaged", "missing")), error


def test_uneven_pages_and_a_damaged_strip_are_named(tmp_path):
    path = save.pillow_tiff(tmp_path / "a", [*VOLUME[:4], VOLUME[4, 1:]])
    assert "page 5 is uint16 of shape (36, 50)" in refusal(path, "zyx")
    with tifffile.TiffFile(path := SAVERS["bigtiff"](tmp_path / "b", VOLUME)) as file:
        offset = file.pages[3].dataoffsets[2]
    flip(path, offset + 50)
    assert "strip 3 of its page 4 is damaged" in refusal(path, "zyx")


def test_gzip_is_inflated_once(tmp_path, monkeypatch):
    array, inflating, opened = open_array(save.nifti(tmp_path / "v", VOLUME)), raw._inflating, []
    monkeypatch.setattr(raw, "_inflating", lambda path: opened.append(path) or inflating(path))
    for z in reversed(range(12)):
        assert np.array_equal(array.read((z, 0, 0), (z + 1,))[0, ..., 0], VOLUME[z])
    assert len(opened) == 1


def test_headers_that_change_what_the_values_mean(tmp_path):
    image = nibabel.Nifti1Image(VOLUME.T / 7 - 1000, np.eye(4), dtype=np.int16)
    nibabel.save(image, tmp_path / "scaled.nii")
    expected = nibabel.load(tmp_path / "scaled.nii").get_fdata().T
    assert np.array_equal(open_array(tmp_path / "scaled.nii").read()[..., 0], expected)

    with mrcfile.new(path := tmp_path / "v.mrc", VOLUME.astype(np.int8)) as file:
        file.header.mapc, file.header.maps = 3, 1
    assert np.array_equal(open_array(path).read()[..., 0], VOLUME.astype(np.int8).T)
    with open(path, "r+b") as file:
        file.seek(152)
        file.write(struct.pack("<4si", b"IMOD", 0))
    assert np.array_equal(open_array(path).read()[..., 0], VOLUME.astype(np.uint8).T)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "v.npy", np.array([[{}, {}]] * 2))
    assert "holds object" in refusal(tmp_path / "v.npy")


@pytest.mark.parametrize("seed", range(30))
def test_a_sweep_reads_each_chunk_once(seed, monkeypatch):
    rng, values = np.random.default_rng(seed), np.moveaxis(CZYX, 0, 3)
    monkeypatch.setattr(sweep, "HELD_BYTES", rng.choice([0, 5000, 10**9]))
    monkeypatch.setattr(sweep, "_CELL_BYTES", rng.choice([1, 3000]))
    chunks, size = (tuple(rng.integers(1, [6, 20, 30]).tolist()) for _ in range(2))
    origins = rng.integers(0, np.subtract(values.shape[:3], size) + 1, (rng.integers(1, 40), 3))
    origins, read = origins[np.lexsort(origins.T[::-1])], []

    def reader(box):
        read.extend(each.grid_cell(chunks) for each in box.blocks(chunks))
        return values[box.slices()]

    cell = sweep.cell_shape(values.shape[:3], chunks, size, 10)
    for origin, box in zip(origins, sweep.sweep(reader, origins, size, cell, 10), strict=True):
        assert np.array_equal(box, values[Box(origin, origin + size).slices()])
    assert len(read) == len(set(read))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ome-zarr3", "n5", "ome-tiff", "slices", "nii.gz"])
def test_pyramids_and_facies_take_any_format(form, cli, tmp_path):
    codes = np.random.default_rng(0).integers(0, 3, (6, 16, 16), np.uint8)
    path = SAVERS[form](tmp_path / "v", codes)
    cli("pyramids", "--stack", path, "--output_dir=p", "--no-shuffle")
    assert np.array_equal(read_levels("p/p-r04.tfrecords")[:, 0], codes)
    np.save("models.npy", codes)
    summaries = [
        cli("facies", "--models", each, "--output_dir", f"f{at}", "--json").json
        for at, each in enumerate([path, "models.npy"])
    ]
    assert summaries[0]["fingerprint"] == summaries[1]["fingerprint"]


@pytest.mark.parametrize(
    "name",
    [
        lambda at: f"2024-01-01_{100000 + at * at + 7 * at}_slice_{at:04}.png",
        lambda at: f"z{at / 2}um.png",
        lambda at: f"run{at // 7}_{at * 5}.png",
    ],
)
def test_slices_are_ordered_by_the_number_that_counts(name, tmp_path):
    for at, plane in enumerate(VOLUME):
        Image.fromarray(plane).save(tmp_path / name(at))
    assert np.array_equal(open_array(tmp_path).read()[..., 0], VOLUME)


def test_channels_that_take_turns_are_not_taken_for_slices(tmp_path):
    for at, plane in enumerate(VOLUME):
        Image.fromarray(plane).save(tmp_path / f"img{at}_z{at // 2}_ch{at % 2}.png")
    assert "Pick one stack" in refusal(tmp_path)
    assert np.array_equal(open_array(f"{tmp_path}:*ch1.png").read()[..., 0], VOLUME[1::2])


def test_an_ome_image_in_several_files(tmp_path):
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="6"><UUID FileName="c{c}.ome.tif">{c}</UUID>'
        "</TiffData>"
        for c in range(2)
    )
    sizes = 'SizeX="50" SizeY="37" SizeZ="6" SizeC="2" SizeT="1"'
    for c in range(2):
        described = (
            f'<?xml version="1.0"?><OME xmlns="ome" UUID="{c}"><Image ID="Image:0"><Pixels '
            f'DimensionOrder="XYZCT" Type="uint16" {sizes}>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"c{c}.ome.tif", CZYX[c], description=described, metadata=None)
    array = pickle.loads(pickle.dumps(open_array(tmp_path / "c0.ome.tif")))
    assert np.array_equal(array.read(), np.moveaxis(CZYX[:2], 0, 3))
    assert len(array.stored.files()) == 2
    assert "whose first is c0.ome.tif" in refusal(tmp_path / "c1.ome.tif")
    (tmp_path / "c1.ome.tif").unlink()
    assert "c1.ome.tif: there is no such file" in refusal(tmp_path / "c0.ome.tif")


@pytest.mark.parametrize("units", ["mm", ["mm"] * 3])
def test_a_stores_own_spacing(units, tmp_path):
    stated = {"voxel_size": [3, 2, 1], "units": units}
    array = open_array(save.zarr_array(tmp_path / "v", VOLUME, attributes=stated), "zyx")
    assert (array.spacing, array.unit) == ((3, 2, 1), "mm")
