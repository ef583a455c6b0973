"""The entry point: picks the command, and turns errors and signals into exit codes."""

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import FrameType

from recordmill.cli import display
from recordmill.cli.jobs import run_job
from recordmill.engine.job import load_job
from recordmill.errors import RecordmillError, UsageError, did_you_mean, explain
from recordmill.registry import job_names
from recordmill.version import VERSION

FAILED, WRONG_USAGE, INTERRUPTED = 1, 2, 130

Command = Callable[[Sequence[str]], int]
# By module, since a job imports none of them.
_TOOLS = {
    "run": "jobs.run_from_files",
    "verify": "tools.run_verify",
    "inspect": "tools.run_inspect",
    "inputs": "tools.run_inputs",
    "versions": "versions.run_versions",
    "diff": "versions.run_diff",
    "checkout": "versions.run_checkout",
    "prune": "versions.run_prune",
    "salvage": "tools.run_salvage",
    "report": "tools.run_report",
    "overlap": "datasets.run_overlap",
    "export": "datasets.run_export",
    "demo": "jobs.run_demo",
}
# All other jobs make a dataset.
_PURPOSES = {
    "look at a dataset": ["report", "inspect", "inputs", "verify", "overlap"],
    "keep its versions": ["versions", "diff", "checkout", "prune"],
    "work on any TFRecords": ["repack", "index", "export", "salvage"],
    "run jobs": ["run", "demo"],
}
_ABOUT = "Turn scientific data into TFRecord training sets."
_MORE_HELP = (
    "'recordmill COMMAND --help' lists a command's flags.\n"
    "Exit status: 0 done, 1 bad data or a failed run, 2 wrong usage, 130 interrupted."
)


def _tool(name: str) -> Command:
    module, _, function = _TOOLS[name].partition(".")
    command: Command = getattr(importlib.import_module(f"recordmill.cli.{module}"), function)
    return command


def _purpose(command: str) -> str:
    try:
        described = _tool(command) if command in _TOOLS else load_job(command).config
    except RecordmillError as error:
        return str(error)
    return (described.__doc__ or "").partition("\n")[0]


def _overview() -> str:
    grouped = {name for names in _PURPOSES.values() for name in names}
    groups = {"make a dataset": [name for name in job_names() if name not in grouped]} | _PURPOSES
    lines = ["usage: recordmill COMMAND [flags]", "", _ABOUT]
    for title, names in groups.items():
        lines += ["", f"{title}:", *(f"  {name:<12} {_purpose(name)}" for name in names)]
    return "\n".join([*lines, "", _MORE_HELP])


def _dispatch(words: Sequence[str]) -> int:
    commands = [*job_names(), *_TOOLS]
    if not words:
        raise UsageError(f"Name a command.\n\n{_overview()}")
    if words[0] in ("-h", "--help", "help", "--version"):
        print(f"recordmill {VERSION}" if words[0] == "--version" else _overview())
        return 0
    if words[0] not in commands:
        hint = did_you_mean(words[0], commands) or " See 'recordmill --help'."
        raise UsageError(f"There is no command '{words[0]}'.{hint}")
    if words[0] in _TOOLS:
        return _tool(words[0])(words[1:])
    return run_job(words[0], words[1:])


def _keep_stderr_to_ourselves() -> None:
    """Silences C libraries and the processes that Beam starts, which write to descriptor 2."""
    if sys.stderr is sys.__stderr__:
        ours, encoding = os.dup(2), getattr(sys.stderr, "encoding", None)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        sys.stderr = os.fdopen(ours, "w", 1, encoding, "backslashreplace")


def _set_up_logging(verbose: bool) -> None:
    if not verbose:
        _keep_stderr_to_ourselves()
    # Before Beam is imported: it adds a handler of its own if the root logger has none.
    handler = logging.StreamHandler()
    if not verbose:
        handler.addFilter(logging.Filter("recordmill"))
        handler.setFormatter(logging.Formatter("recordmill: %(message)s"))
        warnings.simplefilter("ignore")
    logging.basicConfig(level=logging.INFO if verbose else logging.WARNING, handlers=[handler])


def main(words: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        from recordmill.cli.completion import complete

        complete([*job_names(), *_TOOLS])
    words = sys.argv[1:] if words is None else words
    verbose, as_json = "--verbose" in words, "--json" in words
    _set_up_logging(verbose)
    # Else Python spends a third of a second on Beam's objects before it exits.
    atexit.register(gc.freeze)
    signals: list[int] = []

    def interrupt(number: int, _: FrameType | None) -> None:
        # Only once: a second Ctrl-C must not cut the clean-up short.
        signals.append(number)
        if len(signals) == 1:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    try:
        status = _dispatch(words)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as head, has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (Exception, KeyboardInterrupt) as error:
        if verbose:
            traceback.print_exc()
        # Beam may have wrapped the KeyboardInterrupt in an error of its own.
        if signals:
            display.show_error(
                RecordmillError("Interrupted.", code="interrupted"), "interrupted", as_json=as_json
            )
            return INTERRUPTED
        explained = explain(error)
        display.show_error(explained, "failed", as_json=as_json)
        return WRONG_USAGE if isinstance(explained, UsageError) else FAILED
