"""Whatever makes a dataset out of date must do so at a glance too."""

import os
from pathlib import Path

import pytest

from recordmill import execution
from recordmill.engine import glance

CONVERTER = """
def convert(sample):
    return {"text": sample.read_bytes() + open("ending.txt", "rb").read()}
"""
BUILD = "build", "--inputs=in", "--convert=mine.py:convert", "--output_dir=out", "--json"


def rewrite_keeping_size_and_time():
    before = os.stat("in/a/1.txt")
    Path("in/a/1.txt").write_text("9")
    os.utime("in/a/1.txt", ns=(before.st_atime_ns, before.st_mtime_ns))


def link_a_folder():
    os.mkdir("more")
    Path("more/7.txt").write_text("7")
    os.symlink("../more", "in/more")


CHANGES = {
    "rewritten": rewrite_keeping_size_and_time,
    "added": lambda: Path("in/a/new.txt").write_text("new"),
    "renamed": lambda: os.rename("in/a", "in/b"),
    "linked": link_a_folder,
    "converter": lambda: Path("mine.py").write_text(CONVERTER.replace("text", "words")),
    "opened": lambda: Path("ending.txt").write_text("?"),
    "lost shard": lambda: next(Path("out").glob("train-*")).unlink(),
}


@pytest.fixture
def built(cli, monkeypatch):
    monkeypatch.setattr(glance, "LEAST_FILES", 1)
    os.makedirs("in/a")
    for number in range(3):
        Path(f"in/a/{number}.txt").write_text(str(number))
    Path("mine.py").write_text(CONVERTER)
    Path("ending.txt").write_text("!")
    cli(*BUILD)


def timeless(summary):
    return {key: summary[key] for key in summary.keys() - {"started", "ended", "seconds"}}


def test_a_glance_says_what_the_listing_would(built, cli, monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr(execution, "find")
        at_a_glance = cli(*BUILD).json
    os.remove("out/.recordmill/build.glance")
    assert at_a_glance["status"] == "up to date"
    assert timeless(at_a_glance) == timeless(cli(*BUILD).json)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_glance_misses_no_change(built, cli, change):
    CHANGES[change]()
    assert cli(*BUILD).json["status"] == "done"


@pytest.mark.slow
def test_a_glance_misses_no_flag_and_no_other_version(built, cli):
    for flag in "--force", "--compression=gzip":
        assert cli(*BUILD, flag).json["status"] == "done"
    cli("checkout", "out", 1)
    assert cli(*BUILD, "--compression=gzip").json["status"] == "done"
