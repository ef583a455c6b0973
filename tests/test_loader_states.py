"""A restarted run gets the batches that it would have had."""

import itertools
import json

import numpy as np
import pytest

from recordmill.loaders import GANSimDataset, SingleFileDataset, SlideDataset, TFRecordDataset
from recordmill.loaders.streams import Order

LOADERS = {
    "pyramid": lambda demo: TFRecordDataset(
        demo / "pyramid", max_label_size="full", mirror_augment=True, worker_index=1, worker_count=5
    ),
    "gansim": lambda demo: GANSimDataset(demo / "facies/TrainingData", labeltypes=[1], seed=2),
    "paired": lambda demo: GANSimDataset(demo / "facies/TrainingData", labeltypes=[1], paired=True),
    "slides": lambda demo: SlideDataset(demo / "slides", ".tif", 16, 2, mask_dir="masks"),
}


def saved(loader):
    return json.loads(json.dumps(loader.get_state()))


def steps(loader):
    """A schedule that goes on at one level, and then grows."""
    for size, lod in [(3, 1)] * 3 + [(2, 0)] * 2 + [(3, 1)]:
        yield loader.get_minibatch_np(size, lod), loader.get_random_labels_np(4)


@pytest.mark.parametrize("name", LOADERS)
def test_a_new_loader_goes_on(name, demo, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    loader, restarted = LOADERS[name](demo), LOADERS[name](demo)
    list(steps(loader))
    if name == "gansim":
        loader.get_minibatch_probandwell_np(3, 1)
    state = saved(loader)
    restarted.set_state(state)
    assert saved(restarted) == state
    np.testing.assert_equal(list(steps(restarted)), list(steps(loader)))
    assert state != saved(restarted)


def test_one_file_goes_on_to_its_end(demo):
    loader, restarted = (SingleFileDataset(demo / "pyramid/pyramid-r03.tfrecords") for _ in "ab")
    for _ in range(2):
        loader.get_minibatch_np(10)
    restarted.set_state(saved(loader))
    np.testing.assert_equal(last := restarted.get_minibatch_np(10), loader.get_minibatch_np(10))
    assert len(last[0]) == 4
    restarted.set_state(saved(loader))
    with pytest.raises(Exception, match="has ended"):
        restarted.get_minibatch_np(10)


def test_a_tf_dataset_goes_on(demo):
    loader, restarted = (LOADERS["pyramid"](demo) for _ in "ab")
    batches = loader.as_tf_dataset(3, 2).as_numpy_iterator()
    for _ in range(5):
        next(batches)
    restarted.set_state(saved(loader))
    later = list(restarted.as_tf_dataset(3, 2).take(6).as_numpy_iterator())
    np.testing.assert_equal(later, [next(batches) for _ in range(6)])


def test_another_loaders_state_is_refused(demo):
    loader = TFRecordDataset(demo / "pyramid")
    for state, message in [
        (saved(TFRecordDataset(demo / "pyramid", seed=1)), "seed is 1, but this loader's is 0"),
        (saved(TFRecordDataset(demo / "pyramid", max_images=5)), "items is 5"),
        ({}, "not a state"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.set_state(state)


def test_skipping_is_the_same_as_drawing():
    rng = np.random.default_rng(0)
    for _ in range(200):
        workers, size, taken = rng.integers(1, [4, 9, 20]).tolist()
        order = Order(True, bool(rng.integers(2)), 1, int(rng.integers(workers)), workers)
        count = int(rng.integers(workers, 30))
        drawn, skipped = (
            [
                (each.rows.tolist(), each.key)
                for each, _ in zip(order.draws(count, size, (0,), first), range(stop), strict=False)
            ]
            for first, stop in ((0, taken + 5), (taken, 5))
        )
        assert skipped == drawn[taken:]


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_workers_get_equally_many_batches(drop_remainder):
    for count, workers, size in itertools.product(range(3, 20), (1, 2, 3), (1, 2, 4)):
        orders = [Order(True, False, 1, at, workers) for at in range(workers)]
        shares = [list(e.draws(count, size, (0,), drop_remainder=drop_remainder)) for e in orders]
        assert len(set(map(len, shares))) == 1
        rows = sorted(row for share in shares for draw in share for row in draw.rows)
        if drop_remainder:
            assert len(rows) == len(set(rows)) == len(shares[0]) * workers * size
            assert count - len(rows) < workers * size
        else:
            assert (rows if size > 1 else sorted(set(rows))) == list(range(count))
    with pytest.raises(ValueError, match="count each once"):
        next(Order(worker_count=2).draws(3, 1, (0,)))


def test_tf_datasets_of_workers_end_together(demo):
    for drop_remainder, expected in (False, [[3, 1], [4, 1]]), (True, [[4], [4]]):
        loaders = [
            TFRecordDataset(
                demo / "pyramid", repeat=False, max_images=9, worker_index=at, worker_count=2
            )
            for at in (1, 0)
        ]
        datasets = [each.as_tf_dataset(4, 3, drop_remainder=drop_remainder) for each in loaders]
        assert [[len(images) for images, _ in each] for each in datasets] == expected
