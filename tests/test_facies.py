import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

from recordmill import RecordReader
from recordmill.jobs.facies.demo import make_channels, write_gslib
from tests.helpers import REAL_DATA, changed, needs_real_data, read_levels

FACIES = ["facies", "--models=m.gslib", "--output_dir=out", "--json"]
MODELS, PARAMETERS = make_channels(10, 16)
STORED = np.uint8([0, 255, 128])


@pytest.fixture(autouse=True)
def models(tmp_path):
    write_gslib(tmp_path / "m.gslib", MODELS)


def read_set(folder, name, level="1r04"):
    stem = folder / name / name
    return (
        read_levels(f"{stem}-{level}.tfrecords")[:, 0],
        read_levels(f"{stem}-2probimages.tfrecords", "float16")[:, 0],
        read_levels(f"{stem}-3wellfacies.tfrecords")[:, 0],
        np.load(f"{stem}-4rxx.labels"),
    )


def blurred(model, number):
    width, values = 13 + 2 * number, np.array([0, 1, 0.5])[model]
    kernel = np.exp(-np.square(np.indices((width, width)) - width // 2).sum(axis=0) / (2 * width))
    return signal.convolve2d(values, kernel / kernel.sum(), "same", fillvalue=values.mean())


def test_gansims_split_with_one_order_in_all_files(cli, tmp_path):
    header = "Orientation (deg);Channel width;amplitude;wavelength"
    np.savetxt(
        tmp_path / "p.csv", PARAMETERS, delimiter=";", header=f"My runs\n{header}", comments=""
    )
    command = [*FACIES, "--parameters=p.csv", "--train_size=15", "--separate_flips"]
    plan, summary = cli(*command, "--plan").json, cli(*command).json
    assert [plan["records"], plan["files"]] == [summary["records"], summary["files"]]
    assert plan["bytes"] == pytest.approx(summary["bytes"], rel=0.01)
    models = np.concatenate([MODELS, MODELS[:, ::-1]])
    orientation, width, amplitude, wavelength = PARAMETERS.T
    rest = [(MODELS == 0).mean(axis=(1, 2)), width, np.minimum(amplitude / wavelength, 0.55)]
    labels = np.hstack([[-orientation, *rest], [orientation, *rest]]).T
    labels = (labels - labels.min(axis=0)) / np.ptp(labels, axis=0) * 2 - 1
    train, test = np.split(np.random.RandomState(232).permutation(20), [15])
    kept, order = (
        np.random.RandomState(32).randint(0, 8, 15),
        np.random.RandomState(123).permutation(15),
    )
    sets = {
        "TrainingData": (train[order], zip(train[order], kept[order], strict=True)),
        "TestData": (test, ((model, number) for model in test for number in range(8))),
    }
    for name, (members, expected_maps) in sets.items():
        facies, maps, wells, found_labels = read_set(tmp_path / "out", name)
        assert np.array_equal(facies, STORED[models[members]])
        assert found_labels == pytest.approx(labels[members], abs=1e-6)
        assert maps == pytest.approx(
            np.array([blurred(models[at], k) for at, k in expected_maps]), abs=5e-4
        )
        least, span = maps.min(axis=(1, 2), keepdims=True), np.ptp(maps, axis=(1, 2), keepdims=True)
        assert set(np.unique(wells)) == {0, 1, 2}
        assert ((maps - least) / span)[wells == 2].min() > 0.399
        assert set((wells > 0).sum(axis=(1, 2))) <= set(range(1, 21))
    assert "flips of training models" in summary["details"]["notes"][0]
    assert (
        RecordReader(tmp_path / "out/TestData/*2prob*", decode="schema")[0]["pixels"].dtype
        == np.float16
    )
    assert cli(*command).json["status"] == "up to date"
    (tmp_path / "out/TestData/TestData-4rxx.labels").write_bytes(b"")
    assert "4rxx.labels" in cli("verify", "out/TestData", expect=1).out
    cli(*FACIES, "--train_size=1")
    assert not list(tmp_path.glob("out/TestData/*"))


def both_sets(folder, level="1r04"):
    return [read_set(folder / "out", name, level)[0] for name in ("TrainingData", "TestData")]


def pieces(models, side):
    """Every square of cells in them, in every mirror image and quarter turn."""
    squares = sliding_window_view(models, (side, side), (1, 2)).reshape(-1, side, side)
    turns = [np.rot90(each, k, (1, 2)) for each in (squares, squares[:, ::-1]) for k in range(4)]
    return {square.tobytes() for turn in turns for square in turn}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 3, shape, np.uint8)


def test_flips_and_the_labels_scale_belong_to_training_alone(cli, tmp_path):
    cli(*FACIES, "--train_size=0.7")
    train, test = both_sets(tmp_path)
    assert (len(train), len(test)) == (14, 3)
    assert set(map(bytes, train)) == set(map(bytes, train[:, ::-1]))
    assert set(map(bytes, test)) == set(map(bytes, STORED[MODELS])) - set(map(bytes, train))
    train_mud, test_mud = ((each == 0).mean(axis=(1, 2)) for each in (train, test))
    expected = (test_mud - train_mud.min()) / np.ptp(train_mud) * 2 - 1
    assert read_set(tmp_path / "out", "TestData")[3][:, 1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("flip", ["--flip", "--no-flip"])
def test_copies_and_flips_in_the_input_share_a_set(flip, cli, tmp_path):
    alike = [MODELS, MODELS, MODELS[:, ::-1], MODELS[..., ::-1], MODELS.swapaxes(1, 2)]
    write_gslib("m.gslib", np.concatenate(alike))
    cli(*FACIES, "--train_size=0.7", flip)
    train, test = both_sets(tmp_path)
    assert len(test) == 15
    assert not pieces(train, 16) & pieces(test, 16)


@pytest.mark.parametrize(
    ("grids", "stride", "counts"),
    [
        (noise(1, 32, 80), 4, (55, 15)),
        (noise(5, 24, 24), 4, (36, 9)),
        (np.concatenate([noise(5, 40, 40), noise(5, 40, 40)[:, ::-1]]), 16, (32, 8)),
    ],
    ids=["one grid", "several", "flipped grids"],
)
def test_test_windows_share_no_cells_with_training(grids, stride, counts, cli, tmp_path):
    write_gslib("m.gslib", grids)
    command = [*FACIES, "--resolution=16", f"--stride={stride}", "--train_size=0.8", "--no-flip"]
    assert cli(*command).json["inputs"] == sum(counts)
    train, test = both_sets(tmp_path)
    assert (len(train), len(test)) == counts
    assert not pieces(train, 6) & pieces(test, 6)
    assert cli(*command).json["status"] == "up to date"


@pytest.mark.parametrize(
    ("grids", "flags", "why"),
    [
        (MODELS[:1], [], "there is one model"),
        (np.stack([MODELS[0], MODELS[0, ::-1]]), [], "or flips of one"),
        (noise(1, 24, 24), ["--resolution=16", "--stride=2"], "all windows overlap"),
    ],
)
def test_a_test_set_that_cannot_be_filled_is_refused(grids, flags, why, cli):
    write_gslib("m.gslib", grids)
    error = cli(*FACIES, *flags, expect=1).json["error"]
    assert why in error
    assert "--train_size 1" in error
    cli(*FACIES, *flags, "--train_size=1")


def test_a_few_models_still_give_a_test_set(cli, tmp_path):
    write_gslib("m.gslib", MODELS[:3])
    cli(*FACIES)
    assert list(map(len, both_sets(tmp_path))) == [4, 1]


def only_model(cli, *flags):
    cli(*changed(*FACIES, "--no-flip", "--train_size=1", *flags))
    (model,) = read_levels("out/TrainingData/TrainingData-1r04.tfrecords")[:, 0]
    return model


def test_codes_are_not_guessed_or_rounded(cli):
    write_gslib("m.gslib", (MODELS[:1] > 0) + 1)
    assert "--codes, such as 1,2,3" in cli(*FACIES, expect=1).json["error"]
    assert np.array_equal(only_model(cli, "--codes=1,2,3"), (MODELS[0] > 0) * 255)
    # float32 rounds the second of these to the first.
    large = f"--codes={2**24},{2**24 + 1},{2**24 + 2}"
    write_gslib("m.gslib", MODELS[:1].astype(int) + 2**24)
    assert np.array_equal(only_model(cli, large), STORED[MODELS[0]])
    np.save("m.npy", np.full((16, 16), 2**24, np.float32))
    assert not only_model(cli, large, "--models=m.npy").any()
    write_gslib("m.gslib", np.where(MODELS == 2, -9966699, MODELS.astype(int)))
    assert "the code -9966699" in cli(*FACIES, expect=1).err


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("# NX 16\n# NY 16\n# NZ 1\n# SORTING -Y+X+Z\ncode", MODELS[0, ::-1].T),
        ("# NX 16\n# NY 16\n# SORTING +X-Y\ncode", MODELS[0, ::-1]),
        ("16 1 16\n1\ncode", MODELS[0]),
        ("no size\n1\ncode", MODELS[0]),
    ],
)
def test_the_order_of_a_grids_cells(header, cells, cli):
    np.savetxt("m.gslib", cells.ravel(), "%d", header=header, comments="")
    assert np.array_equal(only_model(cli), STORED[MODELS[0]])


@pytest.mark.parametrize("width", [32, 128])
def test_an_oblong_grid_without_a_size_is_not_folded_into_a_square(width, cli):
    grid = make_channels(2, 128)[0][1, -4096 // width :, :width]
    np.savetxt("m.gslib", grid.ravel(), "%d", header="run\n1\ncode", comments="")
    assert f"seem to be {width} long" in cli(*FACIES, "--train_size=1", expect=1).json["error"]


def test_your_own_maps_wells_and_labels(cli, tmp_path):
    models = MODELS.copy()
    models[3, 0, 0] = 7
    maps = np.stack([models == 1, models == 2], axis=1).astype(float)
    arrays = {"m": models[:, None], "maps": maps, "wells": MODELS, "labels": np.arange(20)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    command = [
        *FACIES,
        "--models=m.npy",
        "--prob_maps=maps.npy",
        "--wells=wells.npy",
        "--label_file=labels.npy",
        "--train_size=0.5",
    ]
    assert "m.npy[3]: it has the code 7" in cli(*changed(*command), expect=1).err
    cli(*changed(*command), "--max_rejects=1")
    facies, maps, _, labels = read_set(tmp_path / "out", "TrainingData")
    assert np.array_equal(
        facies, STORED[np.vstack([MODELS, MODELS[:, ::-1]])[labels[:, 0].astype(int)]]
    )
    assert all(
        any(np.array_equal(own, model == value) for value in (255, 128))
        for own, model in zip(maps, facies, strict=True)
    )
    facies, maps, wells, labels = read_set(tmp_path / "out", "TestData")
    assert np.array_equal(
        STORED[np.concatenate([MODELS, MODELS[:, ::-1]])[labels[:, 0].astype(int)]], facies
    )
    assert np.array_equal(maps[0::2], facies == 255)
    assert np.array_equal(STORED[wells[1::2]], facies)
    assert (
        "has 20 rows, but there are 10"
        in cli(*changed(*command), "--max_rejects=1", "--no-flip", expect=1).err
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: text.replace("16 16 1", "Channels, made 2026-01-05").replace(" ", "\t"),
        lambda text: text.replace("16 16 1\n10", "run\n10 16 16 1 0.5 0.5 0.5 1 1 1").replace(
            " 0 ", " 0.000 "
        ),
        lambda text: text.replace("16 16 1", "2026").replace(" ", ","),
        lambda text: text.replace("16 16 1", "grid (16x16x1)\n"),
    ],
)
def test_gslib_as_people_save_it(change, cli, tmp_path):
    (tmp_path / "m.gslib").write_bytes(change((tmp_path / "m.gslib").read_text()).encode())
    cli(*FACIES, "--no-flip", "--train_size=1")
    order = np.random.RandomState(232).permutation(10)[np.random.RandomState(123).permutation(10)]
    assert np.array_equal(read_set(tmp_path / "out", "TrainingData")[0], STORED[MODELS[order]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "255 cells, but its header says 16 x 16 x 1"),
        (lambda text: text[:-4], "line 268 has 8 numbers"),
        (lambda text: text.replace("\n10\n", "\n9\n"), "9 numbers on each line"),
        (lambda text: "x y\n", "no GSLIB header"),
    ],
)
def test_bad_gslib(change, message, cli, tmp_path):
    (tmp_path / "m.gslib").write_text(change((tmp_path / "m.gslib").read_text()))
    assert message in cli(*FACIES, expect=1).err


@pytest.mark.parametrize(
    "header", ["32 16 1\n1", "grid 32 x 16\n1", "32 16\n1", "run 7\n1 32 16 1"]
)
def test_windows_of_one_oblong_grid(header, cli, tmp_path):
    grid = np.hstack(MODELS[:2])[None]
    np.savetxt(tmp_path / "m.gslib", grid.ravel(), "%d", header=f"{header}\nfacies", comments="")
    assert "its grids are 32 x 16" in cli(*FACIES, expect=1).err
    cli(*FACIES, "--resolution=16", "--stride=8", "--no-flip", "--train_size=1")
    found = read_set(tmp_path / "out", "TrainingData")[0]
    assert sorted(map(bytes, found)) == sorted(
        bytes(STORED[grid[0, :, x : x + 16]]) for x in (0, 8, 16)
    )


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize("rule", ["mode", "mean"])
def test_the_real_training_image(rule, cli, tmp_path):
    folder = REAL_DATA / "pyramids/facies"
    expected = np.load(folder / "expected.npz")
    # With this seed the unflipped window is the test model, which keeps all eight maps.
    seed = next(
        seed for seed in range(123, 140) if np.random.RandomState(seed + 109).permutation(2)[1] == 0
    )
    flags = ["--resolution=64", "--train_size=0.5", f"--pyramid_rule={rule}", f"--seed={seed}"]
    flags.append("--separate_flips")
    cli(*changed(*FACIES, f"--models={folder}/dunes_3facies.sgems", *flags))
    for level in range(2, 7):
        facies, maps, _, _ = read_set(tmp_path / "out", "TestData", f"1r0{level}")
        assert np.array_equal(facies, expected["values" if level == 6 else f"{rule}_r0{level}"])
    assert abs(maps.view(np.int16) - expected["prob"][:, 0].view(np.int16)).max() <= 1
    assert (
        cli(*changed(*FACIES, f"--models={folder}/ti_strebelle.sgems", *flags)).json["inputs"] == 9
    )


def test_the_sets_are_splits(cli):
    cli(*FACIES)
    for split, folder in ("train", "out/TrainingData"), ("test", "out/TestData"):
        assert (
            RecordReader("out", split=split).paths
            == RecordReader(f"{folder}/*-1r04.tfrecords").paths
        )
