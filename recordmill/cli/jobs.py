"""`recordmill JOB`, `recordmill run` and `recordmill demo`."""

import contextlib
import importlib
import itertools
import logging
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from recordmill import execution
from recordmill.cli import display
from recordmill.cli.flags import Parser, add_display_flags, job_parser, names_of, positional_fields
from recordmill.cli.run_config import Setting, as_beam_args, expanded, read_run_configs
from recordmill.collector import lasting_imports, rarely_collecting
from recordmill.dataset.upgrade import RETIRED_KEYS
from recordmill.engine.job import load_job
from recordmill.errors import RecordmillError, UsageError, did_you_mean
from recordmill.registry import job_names
from recordmill.runners import quick_beam, running
from recordmill.runners.launcher import start_launcher_early
from recordmill.schemas.validation import make_config

_LOG = logging.getLogger(__name__)
_CLI_FLAGS = ("plan", "json", "verbose")


def _beam_options() -> Any:
    """Only for flags that cannot be understood without Beam."""
    with lasting_imports():
        return importlib.import_module("recordmill.runners.options")


def _takes_a_value(flag: str) -> bool:
    if "=" in flag or (name := flag.lstrip("-").replace("-", "_")) in running.PLAIN_FLAGS:
        return "=" not in flag
    action = _beam_options().beam_flags().get(name)
    return action is not None and action.nargs != 0


def _split_off_positional(words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words that belong to no flag of Beam's, and the others."""
    loose, beam_words, wants_value = list[str](), list[str](), False
    for word in words:
        is_flag = word.startswith("-")
        (beam_words if is_flag or wants_value else loose).append(word)
        wants_value = is_flag and _takes_a_value(word)
    return loose, beam_words


def run_job(name: str, words: Sequence[str], settings: Mapping[str, Setting] | None = None) -> int:
    """Runs a job with the flags in `words`, which override the `settings` from run configs."""
    start_launcher_early(name, words)
    quick_beam.allow_for(name)
    with rarely_collecting():
        job = load_job(name)
        config_type = job.config
    fields = config_type.model_fields
    parsed, beam_words = job_parser(config_type, f"recordmill {name}").parse_known_args(words)
    values = {name: value for name, value in vars(parsed).items() if name in fields}
    sources, beam_args = {}, []
    for key in positional_fields(config_type):
        loose, beam_words = _split_off_positional(beam_words)
        values |= {key: loose} if loose else {}
    aliases = {alias: name for name, field in fields.items() for alias in names_of(name, field)}
    flags_given = {word[2:].partition("=")[0].replace("-", "_") for word in beam_words}
    for given, setting in (settings or {}).items():
        key = aliases.get(given, given)
        if key.startswith("dask_") and key in flags_given:
            continue
        if key not in fields:
            beam_args += as_beam_args(key, setting, fields)
        elif key in sources:
            raise UsageError(f"{setting.file}: '{given}' is another name for '{key}'. Give one.")
        elif key not in values:
            values[key], sources[key] = expanded(setting), setting.file
    # Before the config, so that a misspelt flag is not reported as a missing one.
    if not running.are_plain(beam_words):
        beam_words = _beam_options().check_beam_args(beam_words, [*fields, *_CLI_FLAGS])
        _beam_options().refuse_repeats(beam_words)
    config = make_config(config_type, values, sources)
    # What a user's converter prints must not get into the result.
    with contextlib.redirect_stdout(sys.stderr), display.progress() as progress:
        if parsed.plan:
            summary = execution.plan(config)
        else:
            summary = execution.run(config, beam_args + beam_words, progress=progress)
    display.show_summary(summary, as_json=parsed.json, is_a_dataset=bool(job.pictures))
    return 0


def run_from_files(words: Sequence[str]) -> int:
    """Run the job that YAML files describe."""
    files = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    if not files:
        parser = Parser(
            prog="recordmill run",
            usage="%(prog)s A.yaml [B.yaml ...] [flags]",
            description="Run the job that YAML files describe. The key 'job' names it, and the "
            "other keys are its flags or Beam's. Later files override earlier ones, and flags "
            "override both. ${VAR} and ${VAR:-default} come from the environment.",
        )
        parser.parse_known_args(words)
        parser.error("give one or more YAML files, before any flags")
    settings = read_run_configs(files)
    if "job" not in settings:
        raise UsageError(
            f"{', '.join(files)}: no job is named. Add 'job:' with one of {', '.join(job_names())}."
        )
    setting = settings.pop("job")
    job = str(expanded(setting)).lower()
    if job not in job_names():
        hint = did_you_mean(job, job_names()) or f" The jobs are {', '.join(job_names())}."
        raise UsageError(f"{setting.file}: there is no job '{job}'.{hint}")
    for key in RETIRED_KEYS.get(job, ()):
        settings.pop(key, None)
    return run_job(job, words[len(files) :], settings)


def run_demo(words: Sequence[str]) -> int:
    """Make small inputs and run every job on them."""
    from recordmill.cli.tools import run_report

    parser = Parser(prog="recordmill demo", description=run_demo.__doc__)
    parser.add_argument(
        "--output_dir",
        "--output-dir",
        default="recordmill-demo",
        help="Where inputs and outputs go. Default: %(default)s.",
    )
    add_display_flags(parser)
    parsed = parser.parse_args(words)
    os.makedirs(parsed.output_dir, exist_ok=True)
    done: dict[str, list[str]] = {}
    for name in job_names():
        try:
            commands = list(demo(parsed.output_dir)) if (demo := load_job(name).demo) else []
        except RecordmillError as error:
            _LOG.warning("Part of the demo is left out. %s", error)
            continue
        for command in commands:
            if done.setdefault(command[0], command) is command:
                if not parsed.json:
                    print(f"\n$ recordmill {display.printable(shlex.join(command))}\n", flush=True)
                run_job(command[0], command[1:] + (["--json"] if parsed.json else []))
    if not parsed.json:
        print("\nTo see each dataset, open its report in a browser:\n")
    for name, (*_, output) in sorted(done.items()):
        if load_job(name).pictures:
            page = os.path.join(parsed.output_dir, "reports", f"{name}.html")
            path = output if os.path.exists(output) else output.rpartition(":")[0] or output
            run_report([path, "--output", page] + (["--json"] if parsed.json else []))
    return 0
