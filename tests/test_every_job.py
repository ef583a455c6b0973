"""The contract that every job keeps: reruns, rejects, kills, repeated steps and odd paths."""

import os
import shutil
import threading
from pathlib import Path

import pytest

import recordmill
from recordmill import storage
from tests.cases import CASES, SPOILERS, comparable, make_inputs
from tests.helpers import CLUSTER, flip, published, snapshot

pytestmark = pytest.mark.parametrize("case", CASES)
MOST_KILLS = 4


class Scene:
    def __init__(self, case, cli, folder):
        self.case, self.cli, self.job = case, cli, case.removesuffix("-auto")
        self.inputs, self.out = folder / "in", folder / "out"

    def run(self, *flags, expect=0):
        command = CASES[self.case](self.inputs, self.out)
        return self.cli(*command, *flags, "--json", expect=expect).json

    def dataset(self):
        return comparable(self.case, published(self.out))

    def data(self):
        """The files that a trainer reads."""
        return sorted(self.out / name for name in snapshot(self.out) if ".recordmill" not in name)

    def touch_inputs(self):
        for name in snapshot(self.inputs):
            later = (self.inputs / name).stat().st_mtime + 5
            os.utime(self.inputs / name, (later, later))

    def verifies(self):
        return self.cli("verify", self.out, expect=None).status == 0


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    make_inputs(folder := tmp_path_factory.mktemp("contract") / "in", is_small=True)
    return folder


@pytest.fixture
def scene(case, inputs, cli, tmp_path):
    shutil.copytree(inputs, tmp_path / "in")
    return Scene(case, cli, tmp_path)


@pytest.mark.slow
def test_reruns(scene):
    before, plan = snapshot(scene.inputs), scene.run("--plan")
    assert not scene.out.exists()
    summary = scene.run()
    assert (summary["status"], summary["inputs"]) == ("done", plan["inputs"])
    assert summary["records"] == pytest.approx(plan["records"], rel=0.2)
    everything, dataset = snapshot(scene.out), scene.dataset()
    assert scene.run("--max_rejects=3")["status"] == "up to date"
    assert snapshot(scene.out) == everything

    for harm in (os.remove, lambda path: flip(path, 20)):
        harm(next(path for path in reversed(scene.data()) if path.stat().st_size))
        assert not scene.verifies()
        assert scene.run()["status"] == "done"
        assert scene.dataset() == dataset
    assert scene.job == "index" or scene.verifies()
    assert snapshot(scene.inputs) == before


@pytest.mark.slow
def test_a_bad_input_is_a_reject_and_costs_no_dataset(scene):
    inputs = scene.run()["inputs"]
    before = {path: path.read_bytes() for path in scene.data()}
    spoilt = SPOILERS[scene.job](scene.inputs)
    (reject,) = scene.run(expect=1)["rejects"]
    assert spoilt.name in reject["path"]
    assert reject["reason"]
    assert reject["remedy"]
    assert {path: path.read_bytes() for path in scene.data()} == before

    # Nothing tells how many rows a cut-off container had.
    if inputs == 1 or scene.case == "build-rows":
        scene.run("--max_rejects=all", expect=1)
    else:
        summary = scene.run("--max_rejects=1")
        assert (summary["inputs"], summary["rejects"]) == (inputs, [reject])
        assert spoilt.name in Path(summary["rejects_file"]).read_text()
        assert scene.run(expect=1)["rejects"] == [reject]


def test_an_input_that_changes_during_the_run_is_not_published(scene, monkeypatch):
    create, once = storage.create, [scene.touch_inputs]

    def change_and_create(*arguments, **options):
        while once:
            once.pop()()
        return create(*arguments, **options)

    monkeypatch.setattr(storage, "create", change_and_create)
    assert "changed" in scene.run(expect=1)["rejects"][0]["reason"]
    assert not scene.data()


@pytest.mark.slow
def test_a_kill_leaves_a_whole_version(scene, tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    records = scene.run()["records"]
    states, lock = [], threading.Lock()

    def after_a_copy(change):
        def changed(*paths):
            with lock:
                if ".staging" not in paths[-1] and (len(paths) > 1 or os.path.exists(paths[0])):
                    # Its holder, this process, would be dead.
                    lease, state = shutil.ignore_patterns("*.lease.lock"), f"state{len(states)}"
                    states.append(shutil.copytree(scene.out, tmp_path / state, ignore=lease))
                change(*paths)

        return changed

    with monkeypatch.context() as patch:
        for name in ("move", "link", "remove"):
            patch.setattr(storage, name, after_a_copy(getattr(storage, name)))
        scene.run("--force")
    dataset = scene.dataset()
    for state in [*states[1 :: -(-len(states) // MOST_KILLS)], states[-1]]:
        shutil.rmtree(scene.out)
        shutil.copytree(state, scene.out)
        if records and scene.job != "index":
            assert len(list(recordmill.RecordReader(scene.out))) == records
        scene.run()
        assert scene.dataset() == dataset
        assert not [name for name in snapshot(scene.out) if "staging" in name or "publish" in name]


@pytest.mark.slow
def test_repeated_steps_and_odd_paths_change_nothing(scene, runner, tmp_path):
    scene.run()
    dataset = scene.dataset()
    (odd := tmp_path / "run [1] é*{x}").mkdir()
    (odd / "in").symlink_to(scene.inputs)
    (scene.inputs / "loop").symlink_to(scene.inputs)
    scene.inputs, scene.out = odd / "in", odd / "out"
    scene.run()
    assert scene.dataset() == dataset
    assert scene.run()["status"] == "up to date"

    scene.out = tmp_path / "repeated"
    runner(attempts=2)
    scene.run(*CLUSTER)
    assert scene.dataset() == dataset


def test_a_strangers_file_is_replaced_only_on_request(scene):
    scene.run()
    target = [path for path in scene.data() if path.name != "manifest.json"][-1]
    shutil.rmtree(scene.out)
    target.parent.mkdir(parents=True)
    for path in (target, scene.out / "notes.txt"):
        path.write_text("mine")
    assert "--overwrite" in str(scene.run(expect=1))
    assert target.read_text() == "mine"
    scene.run("--overwrite")
    assert target.read_bytes() != b"mine"
    assert (scene.out / "notes.txt").read_text() == "mine"
