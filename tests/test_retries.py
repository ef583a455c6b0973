"""Clusters repeat steps, and run two attempts at once. The output must not show it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from recordmill import RecordmillError, storage
from recordmill.engine import commit, shards, shuffle
from recordmill.engine.sink import sink_files
from recordmill.runners import cluster
from recordmill.transforms import steps
from tests.cases import comparable
from tests.helpers import (
    CLUSTER,
    coordinates_command,
    data_files,
    read_payloads,
    save_volume,
    snapshot,
)

# Module-level, because Beam pickles a closure together with a copy of its variables.
HELD_COMMITS = []


def hold_commit(entries, run):
    HELD_COMMITS.append((list(entries), run))


def dataset(folder):
    return comparable("", snapshot(folder))


def at_once(function):
    """Runs four attempts together, and keeps the last one's result."""

    def attempts(*arguments):
        arguments = [list(each) if hasattr(each, "__next__") else each for each in arguments]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: function(*arguments), range(4)))[-1]

    return attempts


@pytest.mark.slow
@pytest.mark.parametrize("faults", [{"attempts": 3}, {"restarts": 1}])
@pytest.mark.parametrize("shards", [3, "auto"])
def test_repeated_bundles_and_a_restarted_job(faults, shards, runner, cli, tmp_path, monkeypatch):
    flags = ["--shards", shards, "--per_partition", 70_000 if shards == 3 else 500]
    cli(*coordinates_command(tmp_path, *flags, output="local/c.gz"))
    runner(**faults)
    cli(*coordinates_command(tmp_path, *flags, *CLUSTER, output="out/c.gz"))
    if shards == "auto":
        local, retried = (read_payloads(data_files(tmp_path / name)) for name in ("local", "out"))
        assert sorted(retried) == sorted(local)
    else:
        assert dataset(tmp_path / "out") == dataset(tmp_path / "local")


def test_repeated_bundles_of_partitions(runner, cli, tmp_path):
    volume = save_volume("in.h5", np.random.default_rng(0).integers(0, 4, (9, 9, 600)))
    command = ["partitions", "--input_volume", volume, "--lom_radius=1,1,1", "--thresholds=0.3"]
    cli(*command, "--min_size=12100", "--output_volume=local/af.h5:af")
    runner(attempts=3)
    cli(*command, "--min_size=12100", "--output_volume=out/af.h5:af", *CLUSTER)
    assert dataset(tmp_path / "out") == dataset(tmp_path / "local")


@pytest.mark.slow
@pytest.mark.parametrize("round_", range(3))
def test_concurrent_attempts_at_writing_joining_and_committing(
    round_, runner, cli, tmp_path, monkeypatch
):
    cli(*coordinates_command(tmp_path, "--shards=20", output="local/c.gz"))
    cli(*coordinates_command(tmp_path, "--shards=30", output="out/c.gz"))
    runner()
    monkeypatch.setattr(shards, "write_shard", at_once(shards.write_shard))
    monkeypatch.setattr(shuffle, "write_sorted", at_once(shuffle.write_sorted))
    monkeypatch.setattr(steps, "commit", at_once(commit.commit))
    cli(*coordinates_command(tmp_path, "--shards=20", *CLUSTER, output="out/c.gz"))
    assert dataset(tmp_path / "out") == dataset(tmp_path / "local")


@pytest.mark.parametrize("links", [0, 2, 4, 5, 7, 9])
def test_a_commit_that_dies_is_finished_by_its_retry(links, runner, cli, tmp_path, monkeypatch):
    def die_then_retry(entries, run):
        entries, link, allowed = list(entries), storage.link, iter(range(links))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "link", lambda *paths: (next(allowed), link(*paths)))
            patch.setattr(
                ThreadPoolExecutor, "map", lambda _, call, items: [call(i) for i in items]
            )
            with pytest.raises(StopIteration):
                commit.commit(entries, run)
        commit.commit(entries, run)

    cli(*coordinates_command(tmp_path, "--shards=2", output="local/c.gz"))
    cli(*coordinates_command(tmp_path, "--shards=3", output="out/c.gz"))
    runner()
    monkeypatch.setattr(steps, "commit", die_then_retry)
    cli(*coordinates_command(tmp_path, "--shards=2", *CLUSTER, output="out/c.gz"))
    assert [each["version"] for each in cli("versions", "out", "--json").json] == [1, 2]
    assert dataset(tmp_path / "out") == dataset(tmp_path / "local")


def test_a_job_that_outlived_its_driver_cannot_publish_over_a_later_run(
    runner, cli, tmp_path, monkeypatch
):
    command = coordinates_command(tmp_path, *CLUSTER)
    runner()
    with monkeypatch.context() as patch:
        patch.setattr(steps, "commit", hold_commit)
        patch.setattr(cluster, "is_dry_run", lambda options: True)
        patch.setattr(storage, "remove_tree", lambda folder: None)
        cli(*command, "--seed=1")
    entries, orphan = HELD_COMMITS.pop()
    cli(*command, "--seed=2")
    later = dataset(tmp_path / "out")
    with pytest.raises(RecordmillError, match="probably by a later run"):
        commit.commit(entries, orphan)
    assert json.loads(cli(*command, "--seed=2", "--json").out)["status"] == "up to date"
    assert dataset(tmp_path / "out") == later


def test_only_the_sinks_last_attempt_counts(tmp_path):
    names = ["shard-00000-of-00001", "shard-00000-of-00002", "shard-00001-of-00002", ".partial"]
    for age, name in enumerate(names):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (age, age))
    assert [file.path for file in sink_files(str(tmp_path))] == [
        str(tmp_path / name) for name in names[1:3]
    ]
