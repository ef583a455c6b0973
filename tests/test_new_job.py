"""The manual's separate package is installed, and adds its job."""

import enum
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
from pydantic import Field

import recordmill
from recordmill.cli.flags import job_parser
from recordmill.jobs.build.demo import write_spectra
from tests.helpers import ROOT, run_process
from tests.test_install import OFFLINE, PIP

PAGE = (ROOT / "docs/new-job.md").read_text()


@pytest.mark.slow
def test_the_manuals_job(tmp_path, cli):
    code, project, commands = re.findall(r"^```\w+\n(.*?)^```", PAGE, re.M | re.S)
    assert len(code.splitlines()) < 40
    (package := tmp_path / "windows-job").mkdir()
    (package / "windows_job.py").write_text(code)
    (package / "pyproject.toml").write_text(project + 'broken = "no_such_module:JOB"\n')
    run_process("install", *OFFLINE, "--target", tmp_path / "site", package, command=PIP)
    write_spectra(tmp_path, 6)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}

    overview = run_process("--help", **options).stdout
    assert re.search(r"windows +Cut spectra", overview)
    assert re.search(r"broken +.*cannot be loaded", overview)
    usage, plan, done, _ = (
        run_process(*shlex.split(line)[1:], **options).stdout for line in commands.splitlines()[1:]
    )
    assert "Channels per window. Default: 64." in usage
    assert "plan: 24 records" in plan
    assert "windows: done: 24 records" in done
    assert ">Records<" in (tmp_path / "windows.html").read_text()
    (tmp_path / "job.yaml").write_text(
        "job: windows\ninputs: spectra\noutput_dir: windows\nwidth: 128"
    )
    assert "up to date" in run_process("run", "job.yaml", **options).stdout

    # This process does not have the package.
    assert recordmill.RecordReader(tmp_path / "windows", decode="schema")[1]["start"] == 128
    cli("verify", "windows")
    cli("report", "windows")
    assert "window: float32[128]" in (tmp_path / "report.html").read_text()


class Mode(enum.Enum):
    A, B = "a", "b"


class Config(recordmill.DatasetConfig):
    job = "mine"
    atoms: list[str] = Field(["N", "CA"])
    box: tuple[int, int] | None = None
    kinds: frozenset[str] = frozenset()
    bits: Literal[8, 16] = 8
    mode: Mode = Mode.A
    table: Path


@pytest.mark.slow
def test_plain_fields_are_flags(cli, tmp_path, monkeypatch):
    def convert(sample, config):
        yield {
            "atoms": config.atoms,
            "sum": sum(config.box) + config.bits,
            "mode": config.mode.value,
        }

    job = recordmill.make_job(Config, convert, picture=lambda record: record["oops"])
    entry = SimpleNamespace(load=lambda: job)
    monkeypatch.setattr("recordmill.registry.job_entry_points", lambda: {"mine": entry})
    usage = " ".join(job_parser(Config, "mine").format_help().split())
    assert all(
        each in usage for each in ("--bits 8|16", "--mode a|b Default: a.", "Default: N,CA.")
    )
    Path("t.csv").write_text("1")
    Path("input").touch()
    command = (
        "mine --inputs input --output_dir out --atoms C,O --atoms S --box 1,2 --bits 16 --mode b"
    )
    command = [*command.split(), "--table=t.csv", "--json"]
    assert cli(*command, "--kinds=a,b,c,d,e,f").json["status"] == "done"
    (record,) = recordmill.RecordReader("out", decode="schema")
    assert (record["atoms"].tolist(), record["sum"], record["mode"]) == (["C", "O", "S"], 19, "b")
    assert cli(*command, "--kinds=f,e,d,c,b,a").json["status"] == "up to date"
    Path("t.csv").write_text("12")
    assert cli(*command, "--kinds=f,e,d,c,b,a").json["status"] == "done"
    assert 'record["oops"]' in cli("report", "out", expect=1).out
    assert "atoms: text[3]" in Path("report.html").read_text()
