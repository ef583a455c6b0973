"""Real processes, killed at random moments. RECORDMILL_KILLS sets how many."""

import contextlib
import multiprocessing
import os
import random
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

from recordmill.cli.main import main
from tests.cases import CASES, comparable, make_inputs
from tests.helpers import changed, published

# Its processes start with Beam imported.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload([__name__, "recordmill.transforms.write"])
EARLIER = {"partitions": "--thresholds=0.5", "index": "--force"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    make_inputs(folder := tmp_path_factory.mktemp("kills") / "in", is_small=True)
    return folder


def data(folder):
    files = published(folder) if Path(folder).exists() else {}
    return {name: content for name, content in files.items() if ".recordmill" not in name}


def run_in(folder, words):
    os.chdir(folder)
    sys.exit(main(words))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def was_killed(words, changes, chance):
    """Counts what appears and goes in the folder, so that quick steps are hit as slow ones are."""
    (driver := SERVER.Process(target=run_in, args=(os.getcwd(), words))).start()
    seen, family = None, []
    while changes and driver.is_alive():
        now = [(folder, names) for folder, _, names in os.walk("out")]
        changes, seen = changes - (now != seen), now
        time.sleep(0.002 if seen else 0.02)
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [first := psutil.Process(driver.pid), *first.children(recursive=True)]
        for victim in chance.choice([family[:1], family[-1:], family]):
            victim.kill()
    driver.join(60)
    deadline = time.monotonic() + 30
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return driver.exitcode != 0


@pytest.mark.slow
@pytest.mark.parametrize("number", range(int(os.environ.get("RECORDMILL_KILLS", 3))))
def test_a_kill_at_a_random_moment(number, inputs, cli, record_property):
    chance, case = random.Random(number), list(CASES)[(number + 4) % len(CASES)]
    job = (words := CASES[case](inputs, "out"))[0]
    # The earlier version has another seed, and so other splits.
    if job == "facies" or any("train_size" in word for word in words):
        words.append("--split_mode=exact")
    cli(*words)
    dataset = next(Path("out").rglob(".recordmill")).parent
    new, fresh, most = data("out"), comparable(case, published("out")), 40
    while True:
        shutil.rmtree("out")
        if chance.random() < 0.7:
            cli(*changed(*words, EARLIER.get(job, "--seed=9")))
        old = data("out")
        workers = f"--direct_num_workers={chance.choice([1, 1, 1, 2])}"
        if was_killed([*words, "--force", workers], changes := chance.randrange(most), chance):
            break
        most = max(changes, 1)

    left, is_whole = data("out"), cli("verify", "out", expect=None).status == 0
    is_linking = bool(list(Path("out").rglob("*.publishing.json")))
    if job == "index":
        assert all(content in (old.get(name), new.get(name)) for name, content in left.items())
        outcome = "file by file"
    elif is_linking:
        current = cli("versions", dataset, "--json").json[-1]["version"]
        cli("checkout", dataset, current, "--to", "committed" / dataset.relative_to("out"))
        assert comparable(case, published("committed")) == fresh
        outcome = "the new version, half linked"
    elif left == old:
        assert is_whole or not old
        outcome = "the last version"
    else:
        assert is_whole
        assert comparable(case, published("out")) == fresh
        outcome = "the new version"
    record_property("outcome", f"{job}: {outcome}")
    cli(*words)
    assert comparable(case, published("out")) == fresh
    assert not list(Path("out").rglob("*.staging"))
