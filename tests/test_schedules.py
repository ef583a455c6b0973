import json
import subprocess
import sys
from pathlib import Path

import pytest
from apache_beam import Pipeline

from tests.helpers import ROOT, coordinates_command, random_partitions, save_volume


@pytest.mark.slow
def test_the_crontab_as_cron_runs_it(tmp_path):
    text = (ROOT / "run_configs/schedules/crontab").read_text()
    *settings, entry = [line for line in text.splitlines() if line and not line.startswith("#")]
    *schedule, command = entry.split(maxsplit=5)
    assert schedule == ["30", "2", "*", "*", "*"]
    assert "%" not in command, "cron turns % into a new line"
    variables = {
        "RECORDMILL": str(Path(sys.executable).parent / "recordmill"),
        "CONFIGS": str(ROOT / "run_configs"),
        "WORK_DIR": str(tmp_path),
    }
    assert [line.partition("=")[0] for line in settings] == list(variables)

    def mail():
        environment = variables | {"PATH": "/usr/bin:/bin"}
        output = subprocess.run(
            command, shell=True, env=environment, capture_output=True, text=True
        )
        return output.stdout + output.stderr

    assert mail().startswith("recordmill: exit status 1\n")
    save_volume(tmp_path / "af.h5", random_partitions((55, 55, 55)))
    assert [mail(), mail()] == ["", ""]
    runs = map(json.loads, (tmp_path / "runs.jsonl").read_text().splitlines())
    assert [run["status"] for run in runs] == ["failed", "done", "up to date"]


def test_up_to_date_starts_no_pipeline(cli, tmp_path, monkeypatch):
    cli(*coordinates_command(tmp_path))
    monkeypatch.setattr(Pipeline, "__init__", lambda *_: pytest.fail("a pipeline was made"))
    assert "up to date" in cli(*coordinates_command(tmp_path, "--runner=FlinkRunner")).out
