import hashlib
import pickle
import shutil
import sys

import numpy as np
import pytest
from scipy import ndimage

from recordmill import Level, RecordmillError
from recordmill.formats.tfrecord.arrays import frame_arrays
from recordmill.jobs.facies.demo import make_channels
from recordmill.loaders import (
    GANSimDataset,
    OutOfRangeError,
    SingleFileDataset,
    SyntheticDataset,
    TFRecordDataset,
)
from recordmill.schemas.example import encode_in_order
from tests.helpers import (
    REAL_DATA,
    flip,
    needs_real_data,
    read_levels,
    run_process,
    snapshot,
    write_records,
)

COUNT = 23


def write_pyramid(folder, name="d", count=COUNT):
    """As another tool would: no manifest. Each image is filled with its number, as is its label."""
    for level in (2, 3, 4):
        images = (np.full((3, 2**level, 2**level), number, np.uint8) for number in range(count))
        write_records(
            folder / f"{name}-r0{level}.tfrecords", (Level(image).encode() for image in images)
        )
    with open(folder / f"{name}-rxx.labels", "wb") as file:
        np.save(file, np.arange(count, dtype=np.float32)[:, None] * np.float32([1, 2]))


@pytest.fixture
def folder(tmp_path):
    write_pyramid(tmp_path / "d")
    return tmp_path / "d"


def numbers(loader, size, batches, lod=0):
    found = []
    for _ in range(batches):
        images, labels = loader.get_minibatch_np(size, lod)
        assert not labels.size or images[:, 0, 0, 0].tolist() == labels[:, 0].tolist()
        found += images[:, 0, 0, 0].tolist()
    return found


def test_attributes(folder):
    before, loader = snapshot(folder), TFRecordDataset(folder, resolution=8, max_label_size="full")
    assert (loader.shape, loader.resolution_log2, loader.dtype) == ([3, 8, 8], 3, "uint8")
    assert (loader.label_size, loader.label_dtype, loader.dynamic_range) == (2, "float32", [0, 255])
    assert loader.label_file == str(folder / "d-rxx.labels")
    assert loader.get_minibatch_np(5, 1.9)[0].shape == (5, 3, 4, 4)
    assert TFRecordDataset(folder).get_minibatch_np(5)[1].shape == (5, 0)
    assert set(loader.get_random_labels_np(999)[:, 0]) == set(range(COUNT))
    with pytest.raises(ValueError, match="lod"):
        loader.configure(5, 2)
    assert snapshot(folder) == before


@pytest.mark.parametrize("buffer_mb", [0, 256])
def test_each_epoch_is_a_seeded_permutation(buffer_mb, folder, monkeypatch):
    def epochs(**options):
        loader = TFRecordDataset(folder, max_label_size=1, buffer_mb=buffer_mb, **options)
        return np.reshape(numbers(loader, 4, COUNT), (4, COUNT)).tolist()

    first = epochs(seed=1)
    assert all(sorted(epoch) == list(range(COUNT)) for epoch in first)
    assert len(set(map(tuple, first))) == 4
    monkeypatch.setattr("recordmill.loaders.core._LEAST_THREADED_BYTES", 0)
    assert epochs(seed=1, num_threads=3) == first != epochs(seed=2)
    assert epochs(shuffle_mb=0) == [list(range(COUNT))] * 4


def test_labels_of_another_dataset_are_refused(folder, tmp_path):
    np.save(tmp_path / "more.npy", np.zeros((COUNT + 1, 2), np.float32))
    with pytest.raises(RecordmillError, match="one row for each"):
        TFRecordDataset(folder, label_file=tmp_path / "more.npy", max_label_size="full")


def test_workers_share_an_epoch(folder):
    loaders = [
        TFRecordDataset(folder, repeat=False, worker_index=index, worker_count=3)
        for index in range(3)
    ]
    assert sorted(number for loader in loaders for number in numbers(loader, 5, 2)) == list(
        range(COUNT)
    )
    with pytest.raises(OutOfRangeError):
        loaders[0].get_minibatch_np(5)


def test_only_a_change_restarts_the_stream(folder):
    loader = TFRecordDataset(folder, shuffle=False, max_images=5)
    loader.get_random_labels_np(9)
    assert numbers(loader, 2, 1) + numbers(loader, 2, 2, lod=0.5) + numbers(
        loader, 2, 1, lod=1
    ) == [0, 1, 2, 3, 4, 0, 0, 1]


def test_mirroring_and_validation(tmp_path):
    image = np.arange(16, dtype=np.uint8).reshape(1, 4, 4)
    write_records(tmp_path / "-r02.tfrecords", [Level(image).encode()])
    write_records(
        tmp_path / "validation-r02.tfrecords", [Level(image + n).encode() for n in (1, 2, 3)]
    )
    loader = TFRecordDataset(tmp_path, mirror_augment=True, max_validation=2)
    corners = np.array(numbers(loader, 200, 2))
    assert set(corners) == {0, 3}
    assert 150 < (corners == 3).sum() < 250
    assert loader.load_validation_set_np()[0][:, 0, 0, 0].tolist() == [1, 2]


@pytest.mark.slow
def test_no_cap_at_two_to_the_twentieth(tmp_path):
    images = np.zeros((2**20 + 5, 1, 4, 4), np.uint8)
    images[-1] = 9
    (tmp_path / "a-r02.tfrecords").write_bytes(frame_arrays(images).data)
    assert numbers(TFRecordDataset(tmp_path, shuffle_mb=0, repeat=False), 2**20, 2)[-2:] == [0, 9]


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda d: (d / "d-r03.tfrecords").unlink(), {}, "no level of side 8"),
        (lambda d: None, {"resolution": 32}, "no level of side 32"),
        (lambda d: (d / "d-r03.tfrecords").write_bytes(b""), {}, "empty"),
        (
            lambda d: (d / "d-r02.tfrecords").write_bytes(
                (d / "d-r02.tfrecords").read_bytes()[:-98]
            ),
            {},
            "has 22",
        ),
        (
            lambda d: (d / "d-r02.tfrecords").write_bytes(
                (d / "d-r02.tfrecords").read_bytes()[:-9]
            ),
            {},
            "cut off",
        ),
        (lambda d: (d / "d-rxx.labels").unlink(), {"max_label_size": 1}, "no label file"),
        (
            lambda d: np.save(d / "few", np.zeros((5, 1))),
            {"max_label_size": 1, "label_file": "few.npy"},
            "5 rows.*23 images",
        ),
        (lambda d: flip(d / "d-r04.tfrecords", -50), {"buffer_mb": 0}, "record 22 at"),
        (lambda d: flip(d / "d-r04.tfrecords", -50), {}, "record 22 at"),
    ],
)
def test_errors(damage, options, message, folder):
    damage(folder)
    with pytest.raises(RecordmillError, match=message):
        TFRecordDataset(folder, **options).get_minibatch_np(COUNT)


def test_foreign_files(folder, tmp_path):
    write_pyramid(folder, "z", count=3)
    (folder / "empty.tfrecords").touch()
    assert TFRecordDataset(folder, max_label_size=1).num_images == COUNT
    moved = shutil.move(folder, tmp_path / "moved")
    with pytest.raises(RecordmillError, match="datasets d, z"):
        TFRecordDataset(moved)
    (moved / "z-r03.tfrecords").unlink()
    assert TFRecordDataset(moved, prefix="z", allow_missing_levels=True).num_images == 3


def test_single_file_and_synthetic(folder):
    loader = SingleFileDataset(folder / "d-r03.tfrecords", 8, folder / "d-rxx.labels", "full")
    assert numbers(loader, 10, 3) == list(range(COUNT))
    with pytest.raises(OutOfRangeError):
        loader.get_minibatch_np(10)
    assert SingleFileDataset(folder / "d-r02.tfrecords").label_size == 0

    class Ones(SyntheticDataset):
        def _generate_images(self, minibatch, lod, shape):
            return np.ones([minibatch, *shape])

    images, labels = Ones(16, 1, "float32", label_size=3).get_minibatch_np(2, lod=4)
    assert (images.tolist(), images.dtype, labels.shape) == ([[[[1]]]] * 2, np.float32, (2, 3))


def test_numpy_needs_no_tensorflow_or_beam(folder):
    code = (
        "import sys, recordmill.loaders as each; "
        "each.TFRecordDataset(sys.argv[1]).get_minibatch_np(2);"
        "print({'apache_beam', 'tensorflow'} & set(sys.modules))"
    )
    assert run_process("-c", code, folder, command=[sys.executable]).stdout == "set()\n"


def test_tensors_in_a_tf_function(folder):
    import tensorflow as tf

    loader = TFRecordDataset(folder, max_label_size=1, shuffle_mb=0, repeat=False)
    step = tf.function(lambda: (*loader.get_minibatch_tf(), loader.get_random_labels_tf(7)))
    for size, lod in ((3, 0), (12, 2)):
        loader.configure(size, lod)
        assert loader.get_minibatch_tf()[1][0, 0] == 0
        images, labels, random = step()
        assert (images.shape[2], labels[0, 0], random.shape) == (16 >> lod, size, (7, 1))
    for call in (step, loader.get_minibatch_tf):
        with pytest.raises(tf.errors.OutOfRangeError):
            call()


def test_a_tiny_model_trains_while_the_level_changes(folder):
    import tensorflow as tf

    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((3, None, None)),
            layers.GlobalAveragePooling2D("channels_first"),
            layers.Dense(1, kernel_initializer="zeros"),
        ]
    )
    model.compile(tf.keras.optimizers.SGD(1e-4), "mse")
    loader, losses = TFRecordDataset(folder, max_label_size=1), []
    for lod in (2, 1, 0):
        dataset = loader.as_tf_dataset(8, lod)
        assert [spec.shape for spec in dataset.element_spec] == [
            (8, 3, 16 >> lod, 16 >> lod),
            (8, 1),
        ]
        losses += model.fit(dataset, steps_per_epoch=12, shuffle=False, verbose=0).history["loss"]
    assert losses[2] < losses[1] < losses[0] / 2
    once = TFRecordDataset(folder, repeat=False).as_tf_dataset(5)
    first, second = ([int(image[0, 0, 0]) for image, _ in once.unbatch()] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(COUNT))


def test_gansim(cli, tmp_path):
    np.save(tmp_path / "m.npy", make_channels(20, 16)[0])
    cli("facies", "--models=m.npy", "--output_dir=out", "--train_size=0.5")
    folder = tmp_path / "out/TestData"
    facies, wells = (
        read_levels(folder / f"TestData-{end}.tfrecords") for end in ("1r04", "3wellfacies")
    )
    maps = read_levels(folder / "TestData-2probimages.tfrecords", "float16")

    def places(found, among):
        return [[bytes(each) for each in among].index(bytes(each)) for each in found]

    loader = GANSimDataset(folder, labeltypes=[3, 1], shuffle_mb=0, well_enlarge=True)
    assert loader.get_minibatch_imageandlabel_np(4, 1)[0].shape == (4, 1, 8, 8)
    _, labels, some_maps, enlarged = loader.get_minibatch_np(4, 1)
    assert np.array_equal(labels, np.load(folder / "TestData-4rxx.labels")[4:8, [3, 1]])
    assert np.array_equal(some_maps, maps[:4])
    assert np.array_equal(
        enlarged,
        ndimage.maximum_filter(wells[:4], (1, 1, 4, 4), mode="constant", origin=(0, 0, -1, -1)),
    )
    assert np.array_equal(loader.get_minibatch_probandwell_tf(99)[0], maps[4:8])
    assert [spec.dtype.name for spec in loader.as_tf_dataset(2).element_spec] == [
        "uint8",
        "float32",
        "float16",
        "uint8",
    ]
    for paired in (True, False):
        images, _, some_maps, some_wells = GANSimDataset(folder, paired=paired).get_minibatch_np(80)
        rows = places(some_maps, maps)
        assert np.array_equal(some_wells, wells[rows])
        assert (places(images, facies) == [row // 8 for row in rows]) == paired
        assert len(set(rows)) > 40
    for path in folder.glob("*-[234]*"):
        path.unlink()
    assert len(GANSimDataset(folder, check_manifest=False).get_minibatch_np(2)) == 2


@pytest.mark.slow
@needs_real_data
def test_a_third_partys_mnist():
    loader = TFRecordDataset(REAL_DATA / "pyramids/mnist", max_label_size="full", shuffle_mb=0)
    images, labels = loader.get_minibatch_np(2000)
    assert labels[:10].argmax(axis=1).tolist() == [4, 9, 8, 9, 2, 0, 0, 5, 8, 8]
    digest = "d3f3b2ef2e4a9e0ff468938fa53b953f285db0da48e9df9e2baf5e0b8089c150"
    assert hashlib.sha256(images).hexdigest() == digest


def test_large_records_are_read_in_place_and_checked(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 1, 256, 256), np.uint8)
    orders = [("data", "shape"), ("shape", "data")] * 2
    features = [{"data": each.tobytes(), "shape": each.shape} for each in images]
    payloads = [
        encode_in_order({key: own[key] for key in order})
        for own, order in zip(features, orders, strict=True)
    ]
    path = write_records(tmp_path / "a-r08.tfrecords", payloads)
    options = {"buffer_mb": 0, "shuffle": False, "repeat": False, "allow_missing_levels": True}
    loader = pickle.loads(pickle.dumps(TFRecordDataset(tmp_path, **options)))
    batches = [each.numpy() for each, _ in loader.as_tf_dataset(3)]
    assert np.array_equal(np.concatenate(batches), images)
    flip(path, -1000)
    with pytest.raises(RecordmillError, match="record 3"):
        loader.get_minibatch_np(4)


def test_another_datasets_validation_set_is_not_taken(tmp_path):
    for name in ("a", "b", "validation-b"):
        write_pyramid(tmp_path, name, 2)
    found = [TFRecordDataset(tmp_path, prefix=name).has_validation_set for name in "ab"]
    assert found == [False, True]


def test_an_interrupt_is_not_taken_for_the_end(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    loader = TFRecordDataset(folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(loader, "_images", interrupt)
        loader.get_minibatch_np(2)
    assert len(loader.get_minibatch_np(2)[0]) == 2
