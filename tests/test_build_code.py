"""A converter reaches the workers, and a changed one rebuilds."""

import functools
import linecache
import sys
import threading
from pathlib import Path

import pytest

import recordmill
from recordmill.jobs.build.functions import copy_function
from tests.helpers import run_process

MINE = """
from lab_units import scale

def convert(sample):
    yield {"n": scale(int(sample.read_bytes()))}
"""
CELL = """
import functools
FACTOR, NAMES = {factor}, {{"a", "b", "c"}}

class Scale:
    def __call__(self, n):
        return n * FACTOR + {offset}

@functools.cache
def scaled(n, extra={extra}):
    return Scale()(n) + extra + len(NAMES) - 3

def convert(sample):
    yield {{"n": scaled(1 // int(sample.read_bytes()))}}
"""


@pytest.fixture
def lab(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    Path("in").mkdir()
    for name in "ab":
        Path(f"in/{name}").write_text("1")
    Path("mine.py").write_text(MINE)
    Path("lab_units.py").write_text("def scale(n):\n    return 2 * n\n")


def numbers():
    return [each["n"] for each in recordmill.RecordReader("out", decode="schema")]


@pytest.mark.slow
@pytest.mark.parametrize("convert", ["mine.py:convert", "mine:convert"])
def test_a_file_and_what_it_imports(convert, lab, cli):
    def status(*flags):
        command = ["build", "--inputs=in", f"--convert={convert}", "--output_dir=out", "--json"]
        return cli(*command, *(flags or ["--threads=1"])).json["status"]

    assert (status("--threads=2"), numbers()) == ("done", [2, 2])
    Path("mine.py").write_text(f"# A comment.\n\n{MINE}")
    assert status() == "up to date"
    for factor in (3, 4):
        Path("lab_units.py").write_text(f"def scale(n):\n    return {factor} * n\n")
        assert (status(), numbers()) == ("done", [factor] * 2)
    assert [status("--revision=2", "--threads=1") for _ in range(2)] == ["done", "up to date"]


def test_workers_need_none_of_the_users_files(lab, runner, cli, monkeypatch):
    from recordmill.runners import local

    def without_the_files(*arguments, run_locally=local.run_locally):
        for name in ("mine.py", "lab_units.py"):
            Path(name).unlink()
        run_locally(*arguments)

    monkeypatch.setattr(local, "run_locally", without_the_files)
    Path("in/b").write_text("x")
    command = ["build", "--inputs=in", "--convert=mine.py:convert", "--output_dir=out", "--json"]
    (reject,) = cli(*command, "--threads=2", "--max_rejects=1").json["rejects"]
    assert "int(sample.read_bytes())" in reject["reason"]
    assert numbers() == [2]


def cell(name, blank_lines=0, factor=2, offset=0, extra=0):
    """Defines a converter as a notebook does: in __main__, from a text that is in no file."""
    text = "\n" * blank_lines + CELL.format(factor=factor, offset=offset, extra=extra)
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), scope := {"__name__": "__main__"})
    return scope["convert"]


@pytest.mark.slow
def test_a_function_from_a_notebook(lab):
    def run(convert, threads=1):
        settings = {"inputs": "in", "output_dir": "out", "threads": threads, "max_rejects": 1}
        return recordmill.run(recordmill.BuildConfig(convert=convert, **settings))

    Path("in/b").write_text("0")
    assert "`yield {" in run(cell("/nowhere/1.py"), threads=2).rejects[0].reason
    assert numbers() == [2]
    assert run(cell("/nowhere/2.py", blank_lines=3)).status == "up to date"
    assert (run(cell("/nowhere/3.py", factor=5)).status, numbers()) == ("done", [5])
    changes = [{}, {"factor": 3}, {"offset": 1}, {"extra": 1}]
    assert len({copy_function(cell("/nowhere/4.py", **each)).digest for each in changes}) == 4
    lock = threading.Lock()
    with pytest.raises(recordmill.UsageError, match="cannot be sent to the workers"):
        run(lambda sample: lock)


@pytest.mark.slow
def test_a_scripts_function_is_up_to_date_in_the_next_process(lab):
    script = CELL.format(factor=2, offset=0, extra=0).replace("scaled(1 //", "scale(") + (
        "import recordmill\nfrom lab_units import scale\n"
        "config = recordmill.BuildConfig(inputs='in', convert=convert, output_dir='out')\n"
        "print(recordmill.run(config).status, scaled)"
    )
    Path("script.py").write_text(script.replace('{"n": scale(', '{"m": scaled(1), "n": scale('))
    outputs = [run_process("script.py", command=[sys.executable]).stdout for _ in range(2)]
    assert [each.partition(" <")[0] for each in outputs] == ["done", "up to date"]


@pytest.mark.parametrize(
    ("convert", "text", "status", "message"),
    [
        ("mine.py", MINE, 2, "FILE.py:FUNCTION"),
        ("other.py:convert", MINE, 2, "there is no file"),
        ("other:convert", MINE, 2, "no Python module 'other'"),
        ("mine.py:convrt", MINE, 2, "Did you mean convert?"),
        ("mine.py:convert", "def convert(sample:\n", 2, "mine.py, line 1"),
        ("mine.py:convert", f"import absent\n{MINE}", 1, "line 1: `import absent`"),
        ("mine.py:convert", "def convert(): pass", 1, "must take one argument"),
    ],
)
def test_a_converter_that_cannot_be_loaded(convert, text, status, message, lab, cli):
    Path("mine.py").write_text(text)
    command = ["build", "--inputs=in", f"--convert={convert}", "--output_dir=out", "--threads=1"]
    assert message in cli(*command, expect=status).err


@pytest.mark.slow
def test_a_function_counts_what_will_really_run(lab):
    """A module that it names runs as it is in memory, and one that it imports as it is on disk."""
    script = """
import importlib, pathlib, recordmill, lab_units
def convert(sample):
    from late import OFFSET
    yield {"n": lab_units.scale(1) + OFFSET}
def run():
    config = recordmill.BuildConfig(inputs="in", convert=convert, output_dir="out", threads=1)
    print(recordmill.run(config).status, recordmill.RecordReader("out", decode="schema")[0]["n"])
run()
pathlib.Path("lab_units.py").write_text("def scale(n): return 30")
run()
importlib.reload(lab_units)
run()
pathlib.Path("late.py").write_text("OFFSET = 100")
run()
"""
    Path("late.py").write_text("OFFSET = 0")
    shown = run_process("-c", script, command=[sys.executable]).stdout
    assert shown.splitlines() == ["done 2", "up to date 2", "done 30", "done 130"]


def test_a_converters_own_state_counts():
    class Scaled:
        def __init__(self, function, gain):
            functools.update_wrapper(self, function)
            self.gain = gain

        def __call__(self, sample):
            return self.__wrapped__(sample) * self.gain

    def with_attribute(gain):
        def convert(sample):
            return convert.gain

        convert.gain = gain
        return convert

    for make in (lambda gain: Scaled(len, gain), with_attribute):
        first, same, other = (copy_function(make(gain)).digest for gain in (1, 1, 2))
        assert first == same != other
