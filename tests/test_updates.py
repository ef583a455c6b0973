"""Updates and resumed runs convert little, and end with a fresh build's bytes."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from recordmill import storage
from recordmill.jobs.pairs import convert as pairs_convert
from recordmill.jobs.pairs.demo import write_pairs
from recordmill.jobs.partitions import plan as partitions_plan
from tests.cases import CASES, make_inputs, pairs
from tests.helpers import data_files, flip, snapshot
from tests.lab import COMMANDS, WRITERS, Lab

ONE_FOR_EACH_THOUSAND = """
import numpy as np

def convert(sample):
    for value in np.load(sample.path)[::1000]:
        yield {"value": float(value)}
"""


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


# Rows change within their files, which test_row_updates.py covers.
CHANGING = [e for e in COMMANDS if e.partition("-")[0] in WRITERS and e != "build-rows"]


@pytest.mark.slow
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
            lab.run(f"--max_rejects={chance.choice([0, 'all'])}", "--max_shrink=1", expect=None)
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
            cli("verify", "out", expect=None)
    # The index of a file that is rejected now stays, by design.
    for name in list(lab.spoilt) if lab.job == "index" else ():
        lab.change(name)
    # Whatever is left, there is enough for each split.
    lab.add(), lab.add(), lab.add()
    lab.assert_as_fresh("--max_rejects=all", "--max_shrink=1")


@pytest.mark.slow
@pytest.mark.parametrize("case", CHANGING)
def test_an_update_converts_only_what_is_new_or_changed(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path)
    assert lab.run()["changes"] == {"new": 8, "changed": 0, "gone": 0, "moved": 0, "reused": 0}
    lab.add(), lab.add(), lab.change(lab.names[1]), lab.remove(lab.names[2])
    planned = lab.run("--plan")["changes"]
    changes = lab.run()["changes"]
    assert changes == planned == {"new": 2, "changed": 1, "gone": 1, "moved": 0, "reused": 6}
    assert lab.run()["status"] == "up to date"
    lab.assert_as_fresh()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["pairs", "pairs-auto", "build", "build-ordered"])
def test_a_damaged_record_is_converted_again(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path, count=20)
    lab.run()
    flip(largest := max(data_files("out"), key=os.path.getsize), largest.stat().st_size // 2)
    lab.add()
    assert 0 < lab.assert_as_fresh()["changes"]["reused"] < 20


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if "auto" not in case and not case.startswith(("tiles", "index"))],
)
def test_a_killed_run_goes_on_from_its_finished_tasks(case, cli, tmp_path, monkeypatch):
    make_inputs(tmp_path / "in", is_small=True)
    monkeypatch.setattr(partitions_plan, "OUTPUT_CHUNK", 8)
    monkeypatch.setattr("recordmill.jobs.partitions.zarr_output.OUTPUT_CHUNK", 8)
    monkeypatch.setattr(partitions_plan, "_BLOCK_SIDE", 24)
    command, written = [*CASES[case]("in", "out"), "--direct_num_workers=1", "--json"], []

    def is_a_task(path):
        written.extend([path] * path.endswith(".finished"))
        return path.endswith(".finished")

    with killed_after(10**6, is_a_task):
        fresh = cli(*command).json
    tasks, written[:] = len(written), []
    shutil.rmtree("out")
    with killed_after(done := tasks * 7 // 10, is_a_task):
        cli(*command, expect=1)
    written.clear()
    planned = cli(*command, "--plan").json["changes"]["reused"]
    with killed_after(10**6, is_a_task):
        resumed = cli(*command).json
    assert len(written) == tasks - done
    assert resumed["fingerprint"] == fresh["fingerprint"]
    # For patches, the plan counts the finished tasks, and the run the sources that they complete.
    reused = resumed["changes"]["reused"]
    if case == "build-rows":
        # Only a run makes the tasks of rows, so the plan knows of none.
        assert (planned, reused) == (0, 180)
    else:
        assert reused == (2 if case == "patches" else planned) >= planned > 0
    assert not list(Path("out").rglob("*.staging"))


def test_joined_files_count_as_work_and_work_for_other_settings_goes(cli, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    command = [*CASES["coordinates"]("in", "out"), "--json"]
    with killed_after(0, lambda path: len(list(Path("out").rglob("*.moved"))) == 2):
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
    monkeypatch.setattr("recordmill.engine.course._LONG_RUN_INPUTS", 4)
    assert "With a number for --shards" in cli(*pairs("in", "out", "--plan")).out
    assert "--shards" not in cli(*pairs("in", "out", "--plan", "--shards=2")).out


@pytest.mark.slow
@pytest.mark.parametrize("case", ["pairs", "pyramids", "tiles", "index"])
def test_max_shrink(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path)
    lab.run()
    before = snapshot("out")
    lab.remove(lab.names[0]), lab.remove(lab.names[0])
    for flags in ([], ["--plan"]):
        failure = lab.run("--max_shrink=5%", *flags, expect=1)
        assert (failure["code"], "n100" in failure["error"]) == ("shrink", True)
    assert snapshot("out") == before
    assert lab.assert_as_fresh("--max_shrink=0.5")["changes"]["gone"] == 2


def test_a_large_loss_needs_the_flag_unless_a_setting_explains_it(cli, tmp_path):
    lab = Lab("pairs", cli, tmp_path, count=12)
    lab.run()
    for name in lab.names[:4]:
        lab.remove(name)
    for flags in [], ["--plan"]:
        failure = lab.run(*flags, expect=1)
        assert failure["code"] == "shrink"
        assert all(text in failure["error"] for text in ("4 of", "n103.jpg", "--max_shrink 34%"))
    assert lab.run("--no-shuffle", "--plan")["changes"]["gone"] == 4
    assert lab.run("--max_shrink=34%")["records"] == 8


def test_inputs_that_shrink_count_as_lost_records(cli, tmp_path):
    lab = Lab("build", cli, tmp_path)
    (lab.folder / "windows.py").write_text(ONE_FOR_EACH_THOUSAND)
    lab.run()
    before = data_files("out")[0].read_bytes()
    for number, name in enumerate(lab.names):
        np.save(lab.files(name)[0], np.full(8, number, np.float32))
    assert lab.run(expect=1)["code"] == "shrink"
    assert data_files("out")[0].read_bytes() == before


@pytest.mark.parametrize("case", [case for case in CASES if "-" not in case and case != "index"])
def test_a_copied_folder_is_up_to_date_and_is_read_once(case, cli, tmp_path, monkeypatch):
    make_inputs(tmp_path / "in", is_small=True)
    cli(*CASES[case]("in", "out"))
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    shutil.rmtree("in")
    summary = cli(*CASES[case]("copy", "out"), "--json").json
    assert (summary["status"], summary["dataset_version"]) == ("up to date", 1)
    monkeypatch.setattr("recordmill.inputs.known_digests.read_digest", None)
    monkeypatch.setattr(
        "recordmill.inputs.splits.twins._sampled", lambda *_, **__: pytest.fail("read")
    )
    assert cli(*CASES[case]("copy", "out"), "--json").json["status"] == "up to date"


def test_other_bytes_under_the_old_size_and_date(cli, tmp_path):
    lab = Lab("build", cli, tmp_path)
    lab.run()
    (path,) = lab.files(lab.names[0])
    before = path.stat()
    np.save(path, np.full_like(np.load(path), 7))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changes = lab.run()["changes"]
    assert (changes["changed"], changes["reused"]) == (1, 7)
    Path("out/.recordmill/build.digests").write_bytes(b"damaged")
    assert lab.run()["status"] == "up to date"
    lab.assert_as_fresh()
