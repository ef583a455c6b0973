"""`recordmill JOB`, `recordmill run` and `recordmill demo`."""

import gc
import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from types import ModuleType

from recordmill.cli import display
from recordmill.cli.flags import (
    Parser,
    add_display_flags,
    job_parser,
    make_config,
    names_of,
    positional_fields,
)
from recordmill.cli.run_config import Setting, as_beam_args, expanded, read_run_configs
from recordmill.cli.tools import run_report
from recordmill.errors import UsageError, did_you_mean
from recordmill.jobs import JOBS
from recordmill.runners.launcher import start_launcher_early
from recordmill.schemas.config import JobConfig

_CLI_FLAGS = ("plan", "json", "verbose")


def _import_execution() -> ModuleType:
    # Importing Beam makes a million lasting objects, which the collector would scan in vain.
    gc.disable()
    from recordmill import execution

    gc.freeze()
    gc.enable()
    return execution


def _split_off_positional(words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words that belong to no flag of Beam's, and the others."""
    if not any(word.startswith("-") for word in words):
        return words, []
    _import_execution()
    from recordmill.runners.options import beam_flags

    loose: list[str] = []
    beam_words: list[str] = []
    wants_value = False
    for word in words:
        is_flag = word.startswith("-")
        (beam_words if is_flag or wants_value else loose).append(word)
        action = beam_flags().get(word.lstrip("-").replace("-", "_"))
        wants_value = is_flag and action is not None and action.nargs != 0
    return loose, beam_words


def run_job(
    config_type: type[JobConfig],
    words: Sequence[str],
    settings: Mapping[str, Setting] | None = None,
) -> int:
    """Runs a job with the flags in `words`, which override the `settings` from run configs."""
    fields = config_type.model_fields
    parsed, beam_words = job_parser(config_type, f"recordmill {config_type.job}").parse_known_args(
        words
    )
    values = {name: value for name, value in vars(parsed).items() if name in fields}
    sources, beam_args = {}, []
    if not parsed.plan and "runner" not in " ".join([*beam_words, *(settings or ())]):
        start_launcher_early(config_type.job)
    for name in positional_fields(config_type):
        loose, beam_words = _split_off_positional(beam_words)
        values |= {name: loose} if loose else {}
    aliases = {alias: name for name, field in fields.items() for alias in names_of(name, field)}
    for given, setting in (settings or {}).items():
        key = aliases.get(given, given)
        if key not in fields:
            beam_args += as_beam_args(key, setting, fields)
        elif key in sources:
            raise UsageError(f"{setting.file}: '{given}' is another name for '{key}'. Give one.")
        elif key not in values:
            values[key], sources[key] = expanded(setting), setting.file
    if beam_args or beam_words:
        # Before the config, so that a misspelt flag is not reported as a missing one.
        _import_execution()
        from recordmill.runners.options import check_beam_args, refuse_repeats

        known = [*fields, *_CLI_FLAGS]
        refuse_repeats(beam_words := check_beam_args(beam_words, known))
        beam_args = check_beam_args(beam_args, known) + beam_words
    config = make_config(config_type, values, sources)
    with display.progress() as progress:
        execution = _import_execution()
        if parsed.plan:
            summary = execution.plan(config)
        else:
            summary = execution.run(config, beam_args, progress=progress)
    display.show_summary(summary, as_json=parsed.json)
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
            f"{', '.join(files)}: no job is named. Add 'job:' with one of {', '.join(JOBS)}."
        )
    setting = settings.pop("job")
    job = str(expanded(setting)).lower()
    if job not in JOBS:
        hint = did_you_mean(job, JOBS) or f" The jobs are {', '.join(JOBS)}."
        raise UsageError(f"{setting.file}: there is no job '{job}'.{hint}")
    return run_job(JOBS[job], words[len(files) :], settings)


def run_demo(words: Sequence[str]) -> int:
    """Make small inputs and run every job on them."""
    parser = Parser(prog="recordmill demo", description=run_demo.__doc__)
    parser.add_argument(
        "--output_dir",
        "--output-dir",
        default="recordmill-demo",
        help="Where inputs and outputs go. Default: %(default)s.",
    )
    add_display_flags(parser)
    parsed = parser.parse_args(words)
    from recordmill.demo import demo_commands

    outputs = {}
    for command in demo_commands(parsed.output_dir):
        if not parsed.json:
            print(f"\n$ recordmill {display.printable(shlex.join(command))}\n", flush=True)
        run_job(JOBS[command[0]], command[1:] + ["--json"] * parsed.json)
        if command[0] != "index":
            outputs[command[0]] = command[-1].removesuffix(":af")
    if not parsed.json:
        print("\nTo see each dataset, open its report in a browser:\n")
    for job, output in outputs.items():
        page = os.path.join(parsed.output_dir, "reports", f"{job}.html")
        run_report([output, "--output", page] + ["--json"] * parsed.json)
    return 0
