import h5py
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from recordmill.jobs.partitions import plan as partitions_plan, segments
from recordmill.jobs.partitions.fractions import box_counts
from tests.helpers import changed, load_volume, save_volume


def by_definition(volume, thresholds, radius_xyz, min_size, whitelist=None, spheres=(), mask=None):
    """Looks at every voxel of every box."""
    radius = radius_xyz[::-1]
    box = tuple(2 * side + 1 for side in radius)
    interior = tuple(slice(r, n - r) for r, n in zip(radius, volume.shape, strict=True))
    ids, sizes = np.unique(volume, return_counts=True)
    kept = [
        i for i in ids[sizes >= min_size] if i != 0 and (whitelist is None or int(i) in whitelist)
    ]
    own = volume[interior]
    fraction = (sliding_window_view(volume, box) == own[..., None, None, None]).sum(
        (3, 4, 5)
    ) / np.prod(box)
    result = np.full(volume.shape, 255, np.uint8)
    result[interior] = np.isin(own, kept) * (
        1 + (np.array(thresholds) <= fraction[..., None]).sum(-1)
    )
    if mask is not None:
        result[interior][sliding_window_view(mask, box).any((3, 4, 5))] = 255
    z, y, x = np.indices(volume.shape)
    for cx, cy, cz, r in spheres:
        result[(x - cx) ** 2 + (y - cy) ** 2 + (z - cz) ** 2 <= r**2] = 255
    return result


def blobs(rng, shape, ids):
    coarse = rng.choice(ids, [side // 3 + 1 for side in shape], p=rng.dirichlet(np.ones(len(ids))))
    return np.kron(coarse, np.ones((3, 3, 3), ids.dtype))[
        : shape[0], : shape[1], : shape[2]
    ].astype(ids.dtype)


def command(volume="in.h5:stack", output="af.h5:af", radius="1,1,1", thresholds="0.5"):
    return [
        *("partitions", "--input_volume", volume, "--output_volume", output),
        *("--lom_radius", radius, "--thresholds", thresholds),
    ]


def commas(numbers):
    return ",".join(map(str, np.ravel(np.array(numbers, object))))


IDS = [
    np.array([0, 1, 2**64 - 1, 2**64 - 2, 2**63, 2**53 + 1, 2**53, 77], np.uint64),
    np.array([0, -1, -128, 5, 127, 9], np.int8),
    np.arange(1, 400, dtype=">u2"),
]


@pytest.mark.parametrize("seed", range(9))
def test_blocks_with_halos_equal_the_definition(seed, cli, monkeypatch):
    monkeypatch.setattr(partitions_plan, "OUTPUT_CHUNK", 4)
    monkeypatch.setattr(partitions_plan, "_BLOCK_SIDE", 8)
    monkeypatch.setattr(segments, "_BLOCKS_PER_GROUP", 5)
    rng = np.random.default_rng(seed)
    ids = IDS[seed % 3]
    volume = blobs(rng, rng.integers(15, 30, 3), ids)
    radius = rng.integers(0, 5, 3).tolist()
    box = int(np.prod([2 * side + 1 for side in radius]))
    # Fractions that voxels have exactly, to pin which side a tie falls on.
    thresholds = sorted([0.3, *(rng.integers(0, box + 1, 5) / box).tolist()])
    # Exactly the size of one segment, which spans many blocks.
    min_size = int(np.sort(np.unique(volume, return_counts=True)[1])[len(np.unique(volume)) // 3])
    flags, extra = ["--min_size", min_size], {}
    if seed >= 3:
        extra["spheres"] = [(8, 9, 7, 3), (20.5, 2, 10, 6.5), (900, 0, 0, 1)]
        flags += ["--exclusion_regions", commas(extra["spheres"])]
        extra["mask"] = rng.random(volume.shape) < 0.001
        flags += ["--mask_volume", save_volume("mask.h5", extra["mask"] * [True, 3, 0.5][seed % 3])]
    if seed >= 6:
        extra["whitelist"] = ids[1::2].tolist()
        flags += ["--id_whitelist", commas(extra["whitelist"])]
    save_volume("in.h5", volume, "stack", chunks=[None, (1, 15, 15), (5, 4, 3)][seed // 3])

    flags.append(f"--direct_num_workers={1 + (seed == 8)}")
    cli(*command(radius=commas(radius), thresholds=commas(thresholds)), *flags)

    expected = by_definition(volume, thresholds, radius, min_size, **extra)
    partitions, attributes = load_volume("af.h5:af")
    np.testing.assert_array_equal(partitions, expected, strict=True)
    interior = expected[
        tuple(slice(r, n - r) for r, n in zip(radius[::-1], volume.shape, strict=True))
    ]
    assert (
        attributes["partition_counts"].tolist()
        == np.array(np.unique(interior, return_counts=True)).tolist()
    )
    assert attributes["bounding_boxes"].tolist() == [[radius, list(interior.shape[::-1])]]


@pytest.mark.parametrize("seed", range(30))
def test_box_counts_for_any_radius_and_window(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.integers(1, 9), rng.integers(1, 20), rng.integers(1, 400)])
    mask = rng.random(shape) < rng.choice([0.3, 1])
    radius = tuple(int(rng.integers(0, side + 3)) for side in shape)
    keep = [slice(*sorted(rng.choice(side + 1, 2, replace=False).tolist())) for side in shape]
    expected = mask.astype(int)
    for axis, r in enumerate(radius):
        padded = np.pad(expected, [(r, r) if axis == each else (0, 0) for each in range(3)])
        expected = sliding_window_view(padded, 2 * r + 1, axis).sum(-1)
    np.testing.assert_array_equal(box_counts(mask, radius, keep), expected[tuple(keep)])


def test_chunks_that_are_inflated_directly_or_were_never_written(cli):
    volume = blobs(np.random.default_rng(0), (45, 40, 50), IDS[0])
    volume[:20] = 77
    with h5py.File("in.h5", "w") as file:
        options = {"chunks": (20, 32, 32), "compression": "gzip", "fillvalue": 77}
        file.create_dataset("stack", volume.shape, ">u8", **options)[20:] = volume[20:]
    cli(*command(), "--min_size", 0)
    assert (load_volume("af.h5:af")[0] == by_definition(volume, [0.5], (1, 1, 1), 0)).all()


def test_the_outputs_layout_and_boxes(cli):
    save_volume("in.h5", np.ones((10, 20, 30), np.uint8), "stack")
    many = np.tile([[0, 0, 0], [9, 9, 9]], (1000, 1, 1))
    with h5py.File("in.h5", "a") as file:
        file["stack"].attrs["bounding_boxes"] = [[[1, 2, 3], [10, 9, 7]], [[0, 0, 0], [2, 20, 10]]]
        file["stack"].attrs["bounding_boxes_1"] = file["stack"].attrs["bounding_boxes_2"] = many
    summary = cli(*command(output="af.h5:/a/b", radius="1,2,3")).out
    assert "Every voxel is background or ignored. Check --min_size" in summary
    with h5py.File("af.h5") as file:
        dataset = file["a/b"]
        assert (dataset.compression, dataset.fillvalue, dataset.chunks) == (
            "gzip",
            255,
            (10, 20, 30),
        )
        boxes = dataset.attrs["bounding_boxes"].tolist()
    assert boxes == [[[2, 4, 6], [8, 5, 1]]] + [[[1, 2, 3], [7, 5, 3]]] * 2000


def test_other_datasets_and_the_input_are_never_erased(cli, tmp_path):
    save_volume("in.h5", np.ones((5, 5, 5), np.uint8), "stack")
    save_volume("af.h5", [1, 2], "precious")
    before = [(tmp_path / name).read_bytes() for name in ("in.h5", "af.h5")]
    assert "holds other datasets (precious)" in cli(*command(), "--overwrite", expect=1).err
    assert "holds other datasets (stack)" in cli(*command(output="in.h5:af"), expect=1).err
    assert "is an input" in cli(*command(output="in.h5:stack"), "--overwrite", expect=2).err
    assert before == [(tmp_path / name).read_bytes() for name in ("in.h5", "af.h5")]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lom_radius", "1,1,3"], 1, "no box of radius x, y, z = (1, 1, 3) fits"),
        (["--mask_volume", "in.h5:small"], 1, "its shape is z, y, x = (2, 2, 2)"),
        (["--input_volume", "in.h5:stak"], 1, "The file has: small, stack. Did you mean stack?"),
        (["--output_volume", "out.h5"], 2, "expected PATH:DATASET"),
        (["--thresholds", "0.5,0.1"], 2, "ascending"),
        (["--thresholds", "10,50"], 2, "less than or equal to 1"),
        (["--exclusion_regions", "1,2,3"], 2, "four numbers for each sphere"),
        (["--mask_configs", "masks {}"], 2, "Did you mean --mask_volume?"),
        (["--max_voxels", "100"], 1, "raise --max_voxels"),
    ],
)
def test_refusals(flags, status, message, cli):
    save_volume("in.h5", np.ones((5, 9, 9), np.uint8), "stack")
    save_volume("in.h5", np.ones((2, 2, 2), np.uint8), "small")
    assert message in cli(*changed(*command(), *flags), expect=status).err
