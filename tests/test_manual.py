"""The manual's examples and every shipped run config, on the demo's data."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from recordmill.cli.flags import job_parser
from tests import flag_reference
from tests.helpers import JOBS, ROOT

# Their examples need a cluster or a bucket. tests/runners covers the same flags.
REMOTE = {"clusters.md", "slurm.md"}
# Their own tests make what these pages need.
ELSEWHERE = REMOTE | {"new-job.md", "objects.md", "pytorch.md", "scans.md"}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)


@pytest.fixture
def work(demo, tmp_path):
    shutil.copytree(demo, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "cells.h5", tmp_path / "groundtruth.h5")
    (tmp_path / "run_configs").symlink_to(ROOT / "run_configs")


def examples(page):
    for language, text in BLOCK.findall(page.read_text()):
        lines = [text] if language == "python" else text.replace("\\\n", "").splitlines()
        yield from (
            each for each in lines if language == "python" or each.startswith("recordmill ")
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in ELSEWHERE and any(examples(page))],
    ids=lambda page: page.name,
)
def test_examples(page, work, cli):
    for text, name in re.findall(
        r"^```yaml\n(# (\S+\.yaml)\n.*?)^```", page.read_text(), re.M | re.S
    ):
        Path(name).write_text(text)
    for example in examples(page):
        if example.startswith("recordmill "):
            cli(*shlex.split(example, comments=True)[1:])
        else:
            exec(compile(example, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]


def test_the_flag_reference_is_current():
    current = flag_reference.flag_reference()
    assert flag_reference.PAGE.read_text() == current, "run: python -m tests.flag_reference"


@pytest.mark.slow
def test_the_common_errors_are_the_codes_own_words():
    folders = (ROOT / name for name in ("recordmill", "schemas"))
    trees = (ast.parse(path.read_text()) for folder in folders for path in folder.rglob("*.py"))
    texts = "\n".join(
        str(node.value)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
    )
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/errors.md").read_text(), re.M)
    assert quoted
    assert [each for each in quoted if each not in texts] == []


@pytest.mark.parametrize("job", JOBS)
def test_each_jobs_run_config(job, work, cli, monkeypatch):
    monkeypatch.setenv("SEGMENTATION", "cells.h5:stack")
    files = [f"run_configs/{job}.yaml", "run_configs/runners/local.yaml"]
    summary = cli("run", *files, "--force", "--json").json
    assert (summary["job"], summary["status"], summary["rejects"]) == (job, "done", [])
    assert any(f"recordmill {job} " in page.read_text() for page in PAGES)


@pytest.mark.parametrize(
    "profile", sorted((ROOT / "run_configs/runners").iterdir()), ids=lambda path: path.name
)
def test_each_runner_profile_is_accepted(profile, work, cli, monkeypatch):
    assert yaml.safe_load(profile.read_text())["runner"]
    for name in re.findall(r"\$\{(\w+)\}", profile.read_text()):
        monkeypatch.setenv(name, "2")
    assert cli("run", "run_configs/pairs.yaml", profile, "--plan", "--json").json["records"] == 40


@pytest.mark.parametrize("job", JOBS)
def test_each_jobs_help_opens_with_an_example_that_works(job, work, cli):
    text = job_parser(JOBS[job], f"recordmill {job}").format_help()
    example = re.search(r"^  recordmill (.*)", text.partition("main flags:")[0], re.M)[1]
    assert cli(*shlex.split(example), "--plan", "--json").json["status"] == "planned"
