"""The `--dask_` flags. The first four are those of Beam's own DaskRunner."""

import argparse
import re
from collections.abc import Callable
from typing import NamedTuple

from recordmill.errors import UsageError
from recordmill.schemas.config import absolute_path

BATCH_SYSTEMS = ("slurm", "pbs", "lsf", "sge", "moab", "oar", "htcondor")
_PREFIX = "dask_"
_FOR_A_RUNNING_CLUSTER = {"client_address", "scheduler_file"}
_FOR_ANY_CLUSTER = {"connection_timeout", "client_name"}
_FOR_THIS_MACHINE = {"cores", "memory"}


class DaskSettings(NamedTuple):
    client_address: str | None = None
    scheduler_file: str | None = None
    connection_timeout: int = 30
    client_name: str = "recordmill"
    cluster: str | None = None
    queue: str | None = None
    account: str | None = None
    walltime: str | None = None
    jobs: int = 1
    cores: int | None = None
    memory: str | None = None
    directives: tuple[str, ...] = ()
    prologue: tuple[str, ...] = ()
    host: str | None = None
    interface: str | None = None
    shared_dir: str | None = None
    log_dir: str | None = None

    @property
    def is_running(self) -> bool:
        return bool(self.client_address or self.scheduler_file)


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    """An empty value, as `${VAR:-}` gives, stands for none."""

    def check(text: str) -> str:
        if text.strip() and not re.fullmatch(pattern, text.strip(), re.IGNORECASE):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return text.strip()

    return check


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, not {text!r}")
    return int(text)


def _directives(text: str) -> list[str]:
    """Each line gets the batch system's own prefix, so none can be a command."""
    lines = (re.sub(r"^#\S+\s+", "", line.strip()) for line in text.splitlines())
    return list(filter(None, lines))


def _path(text: str) -> str:
    return text and str(absolute_path(text))


def add_flags(parser: argparse.ArgumentParser) -> None:
    # These go into a batch script's header, where each system has its own idea of quoting.
    word = _matching(r"\w[\w.,@:+/-]*", "one word of letters, digits and . , @ : + / - _")
    kinds: dict[str, Callable[[str], object]] = {
        "client_address": str,
        "scheduler_file": _path,
        "connection_timeout": _count,
        "client_name": str,
        "cluster": _matching("|".join(BATCH_SYSTEMS), f"one of {', '.join(BATCH_SYSTEMS)}"),
        "jobs": _count,
        "cores": _count,
        "memory": _matching(r"[\d.]*[1-9][\d.]* ?[MGT]i?B?", "a size with its unit, such as 8GB"),
        "shared_dir": _path,
        "log_dir": _path,
        **dict.fromkeys(["queue", "account", "walltime", "host", "interface"], word),
    }
    for name, kind in kinds.items():
        parser.add_argument(f"--{_PREFIX}{name}", type=kind)
    parser.add_argument(f"--{_PREFIX}directives", action="extend", type=_directives)
    parser.add_argument(f"--{_PREFIX}prologue", action="extend", type=str.splitlines)


def given_in(parsed: argparse.Namespace) -> set[str]:
    return {name for name in DaskSettings._fields if getattr(parsed, _PREFIX + name)}


def _refuse(names: set[str], reason: str) -> None:
    if names:
        raise UsageError(f"--{_PREFIX}{min(names)} {reason}")


def _check_directive(line: str, *, is_slurm: bool) -> None:
    if not line.startswith("-"):
        raise UsageError(
            f"--dask_directives: {line!r} is no option, such as --qos=short. In YAML, put one "
            "that has a comma in quotes."
        )
    if is_slurm and re.search(r"(^|\s)(--(array|clusters?|test-only|wait)(?![\w-])|-[aMW])", line):
        raise UsageError(
            f"--dask_directives: with {line!r} the batch jobs could not be followed. For their "
            "number give --dask_jobs, and for another cluster set SLURM_CLUSTERS."
        )


def settings_of(parsed: argparse.Namespace, *, has_client: bool) -> DaskSettings:
    given = given_in(parsed)
    empty = {name for name in _FOR_A_RUNNING_CLUSTER if getattr(parsed, _PREFIX + name) == ""}
    _refuse(empty, "is empty. Give it a value, or leave it out.")
    others = given - _FOR_ANY_CLUSTER
    if has_client:
        _refuse(given, "has no effect, since a client is given. Leave it out.")
    elif given >= _FOR_A_RUNNING_CLUSTER:
        raise UsageError("Give --dask_client_address or --dask_scheduler_file, not both.")
    elif given & _FOR_A_RUNNING_CLUSTER:
        reason = "is for starting a cluster, but a running one is named. Leave out either."
        _refuse(others - _FOR_A_RUNNING_CLUSTER, reason)
    elif "cluster" not in given:
        _refuse(others - _FOR_THIS_MACHINE, "needs a batch system. Add --dask_cluster slurm.")
    elif given >= {"host", "interface"}:
        raise UsageError("Give --dask_host or --dask_interface, not both.")
    values = {name: getattr(parsed, _PREFIX + name) for name in given}
    settings = DaskSettings(**values)
    settings = settings._replace(cluster=settings.cluster and settings.cluster.lower())
    for line in settings.directives if settings.cluster != "htcondor" else ():
        _check_directive(line, is_slurm=settings.cluster == "slurm")
    return settings
