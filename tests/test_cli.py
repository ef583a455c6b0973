import os
import pty
import subprocess
import sys

import pytest

from recordmill.cli.docstrings import description_of
from recordmill.cli.run_config import read_run_configs
from recordmill.runners.options import beam_flags, pipeline_options
from tests.helpers import JOBS, RECORDMILL, changed, coordinates_command, run_process

TOOLS = ["run", "demo", "verify", "inspect", "inputs", "salvage", "report", "overlap", "export"]
CONFIG = """\
job: coordinates
partition_volumes: [v:volume.h5:af]
coordinate_output: c.gz
margin: [0, 0, 0]
per_partition: 10
"""


EVERY_HELP = """
import contextlib, sys
from recordmill.cli.main import main
for command in [[], *([name] for name in sys.argv[1:])]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help", "--verbose"])
"""


@pytest.mark.slow
def test_help_imports_no_beam():
    python = [sys.executable, "-X", "importtime", "-c", EVERY_HELP]
    result = run_process(*JOBS, *TOOLS, command=python)
    for name in ["COMMAND", *JOBS, *TOOLS]:
        assert f"usage: recordmill {name} " in result.stdout
    assert "pydantic" in result.stderr
    assert "apache_beam" not in result.stderr


@pytest.mark.parametrize("config", JOBS.values())
def test_every_field_has_help_and_a_name_that_beam_does_not_own(config):
    assert all(description_of(config, name) for name in config.model_fields)
    assert not {*config.model_fields, "plan", "json", "verbose"} & beam_flags().keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sed", "1"], "Unknown flag --sed. Did you mean --seed?"),
        (["--direct_num_worker=2"], "Did you mean --direct_num_workers?"),
        (["--direct_num_workers=two"], "invalid int value"),
        (["--runner", "FlinckRunner"], "Did you mean FlinkRunner?"),
        (["--streaming"], "batch jobs"),
        (["--margin", "1", "2", "3"], "Unexpected argument '2'"),
        (["--margin", "1,2"], "--margin: expected three whole numbers"),
        (["--margin=1,2,-3"], "--margin: input should be greater than or equal to 0"),
        (["--shards", "0"], "--shards: expected auto or a whole number from 1 up"),
        (["--per_partition", "1.000"], "--per_partition: expected max or min or a whole number"),
        (["--shards", "3", "--coordinate_output", "c@2"], "Give the shard count once"),
        (["--coordinate_output", "out/"], "expected the path of a file"),
    ],
)
def test_wrong_usage(flags, message, cli, tmp_path):
    outcome = cli(*changed(*coordinates_command(tmp_path, *flags, "--json")), expect=2)
    assert message in outcome.err
    assert message in outcome.json["error"]


def test_missing_flags_and_unknown_commands(cli):
    assert "--coordinate_output is required" in cli("coordinates", expect=2).err
    assert "Did you mean coordinates?" in cli("cordinates", expect=2).err


def test_hyphens_and_switches(cli, tmp_path):
    command = coordinates_command(tmp_path, "--per-partition=5", "--direct-num-workers=1", "--json")
    assert cli(*command).json["records"] == 20
    for flags in (["--no-force"], ["--force=False"]):
        assert cli(*command, *flags).json["status"] == "up to date"


def test_run_merges_files_then_flags(cli, tmp_path, monkeypatch):
    coordinates_command(tmp_path)
    (tmp_path / "job.yaml").write_text(CONFIG)
    (tmp_path / "more.yaml").write_text(
        "per_partition: ${COUNT:-7}\ncoordinate_output: ${NAME}$${x}\nrunner: DirectRunner\n"
        "no_pipeline_type_check: false\nexperiments: [a, b]\n"
    )
    monkeypatch.setenv("NAME", "a: #b")
    summary = cli("run", "job.yaml", "more.yaml", "--json").json
    assert (summary["records"], summary["output"]) == (28, str(tmp_path / "a: #b${x}"))
    assert cli("run", "more.yaml", "job.yaml", "--json").json["records"] == 40
    assert cli("run", "job.yaml", "more.yaml", "--per_partition=2", "--json").json["records"] == 8
    monkeypatch.delenv("NAME")
    assert "more.yaml uses ${NAME}" in cli("run", "job.yaml", "more.yaml", expect=2).err


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        f"---\n# nightly\n\n{CONFIG}seed:\n---\n".encode(),
        CONFIG.replace("[v:volume.h5:af]", "\n  - v:volume.h5:af").replace(" ", "\xa0").encode(),
        CONFIG.replace("per_partition: 10", "Per-Partition: 010").encode(),
        CONFIG.replace("[0, 0, 0]", "0 0 0")
        .replace("job: coordinates", "JOB: Coordinates")
        .encode(),
        CONFIG.replace(
            "[v:volume.h5:af]", "\n  - {name: v, path: volume.h5, dataset: af}"
        ).encode(),
    ],
)
def test_run_configs_as_people_save_them(data, cli, tmp_path):
    coordinates_command(tmp_path)
    (tmp_path / "job.yaml").write_bytes(data)
    assert cli("run", "job.yaml", "--plan", "--json").json["records"] == 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "sead: 1\n", "job.yaml: unknown key 'sead'. Did you mean seed?"),
        (CONFIG + "seed: x\n", "job.yaml: seed: input should be a valid integer"),
        (CONFIG + "margin: 1,1,1\n", "job.yaml, line 6: 'margin' is given twice"),
        (CONFIG + "\tseed: 1\n", "job.yaml, line 6"),
        (CONFIG.replace("job: coordinates", "job: coords"), "Did you mean coordinates?"),
        ("seed: 1", "no job is named"),
        ("- a list", "expected one set of 'key: value' lines"),
    ],
)
def test_bad_run_configs(text, message, cli, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    assert message in cli("run", "job.yaml", expect=2).err


def test_keys_inside_a_value_keep_their_spelling(tmp_path):
    (tmp_path / "job.yaml").write_text("Class-IDs: {1-9: 1, '#A0b': 2}\nlabels: {Cost-Centre: a}")
    settings = read_run_configs([str(tmp_path / "job.yaml")])
    assert {key: setting.value for key, setting in settings.items()} == {
        "class_ids": {"1-9": "1", "#A0b": "2"},
        "labels": {"Cost-Centre": "a"},
    }


@pytest.mark.slow
def test_a_pipe_gets_plain_lines_and_no_noise(tmp_path):
    result = run_process(*coordinates_command(tmp_path, "--direct_num_workers=2"))
    stages = [line.split(":")[0] for line in result.stderr.splitlines()]
    assert stages == ["Counting", "Shuffling", "Writing", "Joining"]
    assert "\x1b" not in result.stdout + result.stderr
    assert "repeats" in result.stdout


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = map(str, coordinates_command(tmp_path, "--per_partition=1e6"))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*RECORDMILL, *command], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        while b"Output:" not in screen:
            screen += os.read(ours, 1 << 16)
    os.close(ours)
    assert "━" in screen.decode()
    assert b"records/s" in screen


def test_file_names_stay_text(cli):
    command = ["coordinates", "--coordinate_output=c", "--margin=0,0,0", "--partition_volumes"]
    error = cli(*command, "v:[bold]\x1b[2J.h5:af", expect=1).err
    assert "[bold]\\x1b[2J.h5" in error


def test_flink_gets_large_bundles_unless_told_otherwise():
    options = pipeline_options(["--runner=FlinkRunner", "--max_bundle_size=7"])
    passed = options.get_all_options(retain_unknown_options=True)
    assert (passed["max_bundle_size"], passed["max_bundle_time_mills"]) == ("7", "600000")


@pytest.mark.parametrize(
    ("line", "offered"),
    [("pa", {"pairs", "partitions", "patches"}), ("prune out --k", {"--keep"})],
)
def test_the_shell_completes_commands_and_flags(line, offered, tmp_path):
    line, answer = f"recordmill {line}", tmp_path / "answer"
    asked = {"COMP_LINE": line, "COMP_POINT": str(len(line)), "_ARGCOMPLETE": "1"}
    run_process(env=os.environ | asked | {"_ARGCOMPLETE_STDOUT_FILENAME": str(answer)})
    assert set(answer.read_text().split()) == offered
