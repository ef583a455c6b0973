"""The package runs outside the checkout, beside a user's own transforms.py and schemas.py."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.helpers import ROOT, coordinates_command, run_process

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def copy_source(target, *, links):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "recordmill-demo")
    shutil.copytree(ROOT, target, symlinks=True, ignore=ignored)
    shutil.rmtree(target / "build", ignore_errors=True)
    for name in () if links else ("pipelines", "transforms", "schemas"):
        # What git leaves where symlinks are not supported.
        (target / "recordmill" / name).unlink()
        (target / "recordmill" / name).write_text(f"../{name}")
    return target


def package_files(folder):
    return {
        os.path.relpath(os.path.join(root, name), folder)
        for root, _, names in os.walk(folder, followlinks=True)
        for name in names
        if "__pycache__" not in root
    }


def wheel_by_way_of_an_sdist(source):
    run_process("--no-isolation", source, command=[sys.executable, "-m", "build"])
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Source"]):
        subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "links"),
    [
        (wheel_by_way_of_an_sdist, True),
        pytest.param(
            git_url, False, marks=pytest.mark.skipif(not shutil.which("git"), reason="no git")
        ),
    ],
)
def test_installed(package, links, tmp_path):
    prefix, work = tmp_path / "env", tmp_path / "work"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    # The dependencies come from this environment. Its .pth files, and so the checkout, do not.
    (next(prefix.glob("lib/*/site-packages")) / "dependencies.pth").write_text(
        site.getsitepackages()[0]
    )
    requirement = package(copy_source(tmp_path / "source", links=links))
    run_process(
        "--python", python, "install", "--ignore-installed", *OFFLINE, requirement, command=PIP
    )
    shutil.rmtree(tmp_path / "source")
    work.mkdir()
    for name in ("transforms", "schemas", "pipelines"):
        (work / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")

    where = "import recordmill.transforms.write as module; print(module.__file__)"
    assert run_process("-c", where, command=[python], cwd=work).stdout.startswith(str(prefix))
    options = {
        "command": [prefix / "bin/recordmill"],
        "cwd": work,
        "env": os.environ | {"PYTHONPATH": "."},
    }
    installed = next(prefix.glob("lib/*/site-packages/recordmill"))
    assert package_files(installed) == package_files(ROOT / "recordmill")
    if links:
        assert "coordinates: done" in run_process("demo", **options).stdout
    assert (
        "done"
        in run_process(*coordinates_command(work, "--direct_num_workers=2"), **options).stdout
    )
