"""The manual's separate package is installed, and adds its job."""

import os
import re
import shlex

import recordmill
from recordmill.jobs.build.demo import write_spectra
from tests.helpers import ROOT, run_process
from tests.test_install import OFFLINE, PIP

PAGE = (ROOT / "docs/new-job.md").read_text()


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
