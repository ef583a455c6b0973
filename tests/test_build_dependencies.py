"""What a converter opens and imports counts, its randomness repeats, and its death is a reject."""

import json
import os
from pathlib import Path

import psutil
import pytest

import recordmill


@pytest.fixture
def build(cli):
    Path("in").mkdir()
    for name in "abcd":
        Path(f"in/{name}").write_text(name)

    def run(source, *flags, inputs="in", expect=0):
        Path("mine.py").write_text(source)
        command = ["build", f"--inputs={inputs}", "--convert=mine.py:convert", "--output_dir=out"]
        if not any(flag.startswith("--threads") for flag in flags):
            command.append("--threads=1")
        return cli(*command, "--no-shuffle", "--json", *flags, expect=expect).json

    return run


def values():
    return [each["n"] for each in recordmill.RecordReader("out", decode="schema")]


READS_FILES = """
import functools, os

@functools.cache
def gain():
    return int(open("gain").read())

def convert(sample):
    own = f"{sample.name}.offset"
    yield {"n": gain() + (int(open(own).read()) if os.path.exists(own) else 0)}
"""


def test_a_file_costs_the_inputs_that_use_it(build):
    Path("gain").write_text("10")
    Path("b.offset").write_text("1")
    build(READS_FILES)
    Path("gain").write_text("10")
    assert build(READS_FILES)["status"] == "up to date"
    Path("b.offset").write_text("2")
    Path("c.offset").write_text("3")
    assert build(READS_FILES)["changes"]["reused"] == 2
    assert values() == [10, 12, 13, 10]
    # Only the first input opens it.
    Path("gain").write_text("20")
    build(READS_FILES)
    assert values() == [20, 22, 23, 20]
    # The records stay the same, and the run is needed only once.
    Path("gain").write_text("20\n")
    assert [build(READS_FILES)["status"] for _ in range(2)] == ["done", "up to date"]


def test_a_failed_runs_work_is_not_used_once_a_file_has_changed(build):
    Path("gain").write_text("10")
    Path("d.offset").write_text("none")
    build(READS_FILES, expect=1)
    Path("gain").write_text("20")
    build(READS_FILES, "--max_rejects=1")
    assert values() == [20, 20, 20]
    Path("d.offset").write_text("4")
    build(READS_FILES, "--max_rejects=1")
    assert values() == [20, 20, 20, 24]


def test_a_package_that_is_installed_and_then_upgraded(build, monkeypatch):
    def install(version):
        Path("site/rare.py").write_text(f"N = {'1' * version}")
        Path("site/rare_format-1.dist-info").mkdir(exist_ok=True)
        Path("site/rare_format-1.dist-info/RECORD").write_text("rare.py,,\n")
        metadata = f"Name: rare-format\nVersion: {version}\n"
        Path("site/rare_format-1.dist-info/METADATA").write_text(metadata)

    Path("site").mkdir()
    monkeypatch.syspath_prepend(os.path.abspath("site"))
    source = "def convert(s):\n    yield {'n': __import__('rare').N if s.name > 'b' else 0}"
    assert len(build(source, "--max_rejects=2")["rejects"]) == 2
    for version, value in (1, 1), (2, 11):
        install(version)
        build(source, "--max_rejects=2")
        assert values() == [0, 0, value, value]


def test_files_that_python_does_not_open(build):
    """One is below a linked folder, and one is named in the table."""
    for folder in "scans/a", "store":
        Path(folder).mkdir(parents=True)
    Path("scans/a/raw").symlink_to(os.path.abspath("store"))
    Path("store/loop").symlink_to(os.path.abspath("store"))
    Path("t.csv").write_text("name,mask\na,mask.txt\n")
    source = """
from subprocess import check_output
def convert(s):
    yield {"n": int(check_output(["cat", s.path + "/raw/v", s.row["mask"]]))}
"""
    for linked, named in "11", "21", "23":
        Path("store/v").write_text(linked)
        Path("mask.txt").write_text(named)
        build(source, "--samples=t.csv", inputs="scans/*")
        assert values() == [int(linked + named)]


@pytest.mark.slow
def test_randomness_depends_on_the_seed_and_the_name_alone(build):
    source = """
import random
import numpy as np
def convert(sample):
    yield {"n": random.random()}
    yield {"n": np.random.random()}
"""
    build(source)
    first = values()
    assert len(set(first)) == 8
    Path("in/a").unlink()
    build(source, "--force", "--threads=2")
    assert values() == first[2:]
    build(source, "--seed=1")
    assert not set(values()) & set(first)


DIES = """
import ctypes, json, os, pathlib, subprocess
def convert(sample):
    yield {"n": sample.name}
    if "MENDED" in os.environ:
        return
    if sample.name == "a":
        ctypes.CDLL(None).exit(0)
    if sample.name == "b":
        os.abort()
    if sample.name == "c":
        sleeper = subprocess.Popen(["sleep", "100"])
        pathlib.Path("pid").write_text(json.dumps(sleeper.pid))
        sleeper.wait()
"""


@pytest.mark.slow
def test_an_exit_a_crash_and_a_hang_are_rejects_that_are_tried_again(build, monkeypatch):
    rejects = build(DIES, "--max_rejects=3", "--max_seconds=1.5")["rejects"]
    reasons = {Path(each["path"]).name: each["reason"] for each in rejects}
    assert "exit status 0" in reasons["a"]
    assert "signal 6" in reasons["b"]
    assert "after 1.5 seconds" in reasons["c"]
    assert values() == ["d"]
    sleeper = json.loads(Path("pid").read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == "zombie"
    monkeypatch.setenv("MENDED", "1")
    build(DIES, "--max_rejects=3")
    assert values() == ["a", "b", "c", "d"]


def test_an_exit_while_loading_fails_the_plan(build):
    source = "import os\nos._exit(0)\ndef convert(sample): pass"
    assert "exit status 0 while it was loaded" in build(source, "--plan", expect=1)["error"]
