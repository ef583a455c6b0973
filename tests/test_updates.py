"""Updates and resumed runs convert little, and end with a fresh build's bytes."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

from recordmill.engine import taking_up
from recordmill.formats import storage
from recordmill.jobs.pairs import convert as pairs_convert
from recordmill.jobs.pairs.demo import write_pairs
from recordmill.jobs.partitions import plan as partitions_plan
from tests.cases import CASES, make_inputs, pairs
from tests.helpers import data_files, flip, snapshot
from tests.lab import COMMANDS, WRITERS, Lab


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(steps, counts=lambda path: True):
    """After so many writes the process is dead: it changes nothing more, not even to clean up."""
    left = [steps]

    def mortal(change, cleans_up=False):
        def changed(path, *arguments, **options):
            left[0] -= not cleans_up and counts(path)
            if left[0] >= 0:
                return change(path, *arguments, **options)
            if not cleans_up:
                raise Killed
            return None

        return changed

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("create", "move", "remove", "remove_tree"):
            patch.setattr(storage, name, mortal(getattr(storage, name), "remove" in name))
        yield


CHANGING = [case for case in COMMANDS if case.partition("-")[0] in WRITERS]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RECORDMILL_HISTORIES", 1))))
@pytest.mark.parametrize("case", CHANGING)
def test_any_history_ends_with_a_fresh_builds_bytes(case, seed, cli, tmp_path):
    lab, chance = Lab(case, cli, tmp_path, seed), random.Random(f"{case}{seed}")
    lab.run()
    for _ in range(4):
        for event in chance.choices([lab.add, lab.change, lab.remove, lab.spoil], k=2):
            event(
                chance.choice(lab.names)
                if len(lab.names) - len(lab.spoilt) > 3
                else lab.add() or lab.names[-1]
            )
        with killed_after(chance.choice([chance.randrange(40), chance.randrange(12), 10**6])):
            lab.run(f"--max_rejects={chance.choice([0, 'all'])}", expect=None)
        if chance.random() < 0.3 and (
            files := [
                each
                for each in Path("out").rglob("*")
                if each.is_file() and each.stat().st_size > 40
            ]
        ):
            victim = chance.choice(
                [
                    each
                    for each in sorted(files)
                    if ".json" not in each.name or "catalogue" in each.name
                ]
            )
            flip(victim, chance.choice([20, victim.stat().st_size - 20]))
    # The file of a slide that is rejected now stays, by design.
    for name in list(lab.spoilt) if lab.job in ("tiles", "index") else ():
        lab.change(name)
    lab.assert_as_fresh("--max_rejects=all")


@pytest.mark.parametrize("case", CHANGING)
def test_an_update_converts_only_what_is_new_or_changed(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path)
    assert lab.run()["changes"] == {"new": 8, "changed": 0, "gone": 0, "moved": 0, "reused": 0}
    lab.add(), lab.add(), lab.change(lab.names[1]), lab.remove(lab.names[2])
    planned = lab.run("--plan")["changes"]
    # Nothing can convert the others any more, but their listing is as it was.
    for path in (
        path for name in lab.names[2:-2] for path in lab.files(name) if path.suffix != ".fasta"
    ):
        before, kept = path.stat(), path.read_bytes()[: 60 * (lab.job == "pyramids")]
        shutil.copy2(path, tmp_path / path.name)
        # With its name, since files that became identical would come to share a split.
        path.write_bytes((kept + path.name.encode()).ljust(before.st_size, b"\0"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changes = lab.run()["changes"]
    assert changes == planned
    assert changes | {"moved": 0} == {"new": 2, "changed": 1, "gone": 1, "moved": 0, "reused": 6}
    for path in (
        path for name in lab.names[2:-2] for path in lab.files(name) if path.suffix != ".fasta"
    ):
        shutil.copy2(tmp_path / path.name, path)
    assert lab.assert_as_fresh()["status"] == "up to date"


@pytest.mark.parametrize("case", ["pairs", "pairs-auto", "build", "build-ordered"])
def test_a_damaged_record_is_converted_again(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path, count=20)
    lab.run()
    flip(largest := max(data_files("out"), key=os.path.getsize), largest.stat().st_size // 2)
    lab.add()
    assert 0 < lab.assert_as_fresh()["changes"]["reused"] < 20


def test_other_settings_reuse_records_only_if_they_just_place_them(cli, tmp_path):
    Lab("pairs", cli, tmp_path)

    def reused(*flags):
        return cli(*pairs("in", "out", *flags, "--json")).json["changes"]["reused"]

    assert [reused(), reused("--shards=3"), reused("--no-shuffle"), reused("--force")] == [
        0,
        8,
        8,
        0,
    ]
    assert reused("--class_ids=0=1,1=0") == 0


def test_a_file_of_the_sink_in_which_nothing_changed_is_kept(cli, tmp_path, monkeypatch):
    lab = Lab("proteins-auto", cli, tmp_path)
    lab.run()
    (first,) = data_files("out/records")
    inode = first.stat().st_ino
    for _ in range(3):
        monkeypatch.setattr(taking_up, "_LEAST_KEPT_SHARE", 0.5)
        lab.add()
        lab.assert_as_fresh()
    assert (first.stat().st_ino, len(data_files("out/records"))) == (inode, 2)


@pytest.mark.parametrize("case", ["pairs", "pairs-auto"])
def test_a_run_that_failed_on_rejects_keeps_its_work(case, cli, tmp_path, monkeypatch):
    lab, read = Lab(case, cli, tmp_path, count=20), []
    lab.spoil(lab.names[3]), lab.spoil(lab.names[9])
    assert lab.run(expect=1)["code"] == "rejects"
    read_pair = pairs_convert.read_pair
    monkeypatch.setattr(
        pairs_convert,
        "read_pair",
        lambda each, *more: read.append(each.name) or read_pair(each, *more),
    )
    lab.change(lab.names[3])
    lab.run(expect=1)
    assert lab.run("--max_rejects=1")["changes"]["reused"] == 19
    assert set(read) <= {f"{lab.names[at]}.jpg" for at in (3, 9)}
    lab.assert_as_fresh("--max_rejects=1")


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if "auto" not in case and not case.startswith(("tiles", "index"))],
)
def test_a_killed_run_goes_on_from_its_finished_units(case, cli, tmp_path, monkeypatch):
    make_inputs(tmp_path / "in", is_small=True)
    monkeypatch.setattr(partitions_plan, "OUTPUT_CHUNK", 8)
    monkeypatch.setattr("recordmill.jobs.partitions.zarr_output.OUTPUT_CHUNK", 8)
    monkeypatch.setattr(partitions_plan, "_BLOCK_SIDE", 24)
    command, written = [*CASES[case]("in", "out"), "--direct_num_workers=1", "--json"], []

    def is_a_unit(path):
        written.extend([path] * path.endswith(".finished"))
        return path.endswith(".finished")

    with killed_after(10**6, is_a_unit):
        fresh = cli(*command).json
    units, written[:] = len(written), []
    shutil.rmtree("out")
    with killed_after(done := units * 7 // 10, is_a_unit):
        cli(*command, expect=1)
    written.clear()
    planned = cli(*command, "--plan").json["changes"]["reused"]
    with killed_after(10**6, is_a_unit):
        resumed = cli(*command).json
    assert len(written) == units - done
    assert resumed["fingerprint"] == fresh["fingerprint"]
    # For patches, the plan counts the finished units, and the run the sources that they complete.
    assert resumed["changes"]["reused"] == (2 if case == "patches" else planned) >= planned > 0
    assert not list(Path("out").rglob("*.staging"))


def test_joined_files_count_as_work_and_work_for_other_settings_goes(cli, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    command = [*CASES["coordinates"]("in", "out"), "--json"]
    with killed_after(0, lambda path: len(list(Path("out").rglob("*.joined"))) == 2):
        cli(*command, expect=1)
    shutil.copytree("out", "killed")
    resumed = cli(*command).json
    assert resumed["changes"]["reused"] == 4
    assert resumed["fingerprint"] == cli(*command, "--force").json["fingerprint"]
    shutil.rmtree("out"), shutil.copytree("killed", "out")
    before = set(Path("out").rglob("work/*"))
    with killed_after(0, lambda path: path.endswith(".finished")):
        cli(*command, "--seed=1", expect=1)
    assert before
    assert not any(path.exists() for path in before)
    assert cli(*command, "--seed=1").json["changes"]["reused"] == 0


def test_the_plan_of_a_long_run_says_what_allows_resuming(cli, tmp_path, monkeypatch):
    write_pairs("in/pairs", 5, 8, 8)
    monkeypatch.setattr("recordmill.engine.execution._LONG_RUN_INPUTS", 4)
    assert "With a number for --shards" in cli(*pairs("in", "out", "--plan")).out
    assert "--shards" not in cli(*pairs("in", "out", "--plan", "--shards=2")).out


@pytest.mark.parametrize("case", ["pairs", "pyramids", "tiles", "index"])
def test_max_shrink(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path)
    lab.run()
    before = snapshot("out")
    lab.remove(lab.names[0]), lab.remove(lab.names[0])
    for flags in ([], ["--plan"]):
        failure = lab.run("--max_shrink=20%", *flags, expect=1)
        assert (failure["code"], "2 of the last run's 8" in failure["error"]) == ("shrink", True)
    assert snapshot("out") == before
    assert lab.assert_as_fresh("--max_shrink=0.25")["changes"]["gone"] == 2


def test_prune_waits_for_the_flag_and_for_every_path(cli, tmp_path):
    lab = Lab("tiles", cli, tmp_path, count=2)
    command = CASES["tiles"]("in", "out")
    cli(*command), cli("index", "out")
    lab.remove("n100")
    assert "--prune" in cli(*command).out
    cli(*command, "--prune", "--slides=unmounted", "--max_rejects=1")
    assert Path("out/n100.tfrecords").exists()
    cli(*command, "--prune")
    assert not [name for name in snapshot("out") if "n100" in name]
