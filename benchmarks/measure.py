"""Timing whole processes, with their memory summed over all their children."""

import argparse
import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

RECORDMILL = [sys.executable, "-m", "recordmill"]
REAL_DATA = Path(os.environ.get("RECORDMILL_DATA", Path(__file__).parents[2] / "shared" / "data"))
_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    """Resident memory, summed over processes, so shared libraries count several times."""
    stdout: str
    cpu_seconds: float
    stderr: str = ""
    proportional_bytes: int = 0
    """Likewise, but a page that several processes share counts once. 0 unless it was asked for."""

    def __str__(self) -> str:
        text = f"{self.seconds:.1f} s, {self.peak_bytes / 1e9:.2f} GB"
        if self.proportional_bytes:
            text += f" ({self.proportional_bytes / 1e9:.2f} GB with shared pages counted once)"
        return text


def _family(roots: Sequence[psutil.Process]) -> list[psutil.Process]:
    family = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            family += root.children(recursive=True)
    return family


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def _proportional_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure(
    command: Sequence[object], *, also: Sequence[int] = (), with_proportional: bool = False
) -> Measurement:
    """Runs a command. `also` are the ids of running processes whose memory counts too."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, peak, cpu_before = time.perf_counter(), 0, _children_cpu_seconds()
        process = subprocess.Popen([str(word) for word in command], stdout=stdout, stderr=stderr)
        proportional = 0
        roots = [psutil.Process(pid) for pid in (process.pid, *also)]
        for sample in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
            # Finding children scans every process, which would take CPU from the command.
            if sample % 5 == 0:
                family = _family(roots)
            # It takes the system some milliseconds to work out.
            if with_proportional and sample % 10 == 0:
                proportional = max(proportional, sum(map(_proportional_bytes, family)))
            peak = max(peak, sum(map(_resident_bytes, family)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{stderr.read()}")
        cpu_seconds = _children_cpu_seconds() - cpu_before
        return Measurement(seconds, peak, stdout.read(), cpu_seconds, stderr.read(), proportional)


def median_of(runs: int, command: Sequence[object], *, output: Path | None = None) -> Measurement:
    """Returns the median time and the highest memory. `output` is deleted before each run."""
    results = []
    for _ in range(runs):
        if output:
            shutil.rmtree(output, ignore_errors=True)
            os.sync()
        results.append(measure(command))
    results.sort(key=lambda result: result.seconds)
    middle = results[runs // 2]
    return replace(middle, peak_bytes=max(each.peak_bytes for each in results))


def in_turns(runs: int, commands: Sequence[Sequence[object]]) -> list[Measurement]:
    """Returns each command's median. They take turns, since a shared machine's speed drifts."""
    rounds = [list(map(measure, commands)) for _ in range(runs)]
    return [sorted(own, key=lambda e: e.seconds)[runs // 2] for own in zip(*rounds, strict=True)]


@contextlib.contextmanager
def benchmark(parser: argparse.ArgumentParser) -> Iterator[tuple[argparse.Namespace, Path]]:
    """Yields the arguments and a folder for inputs and outputs."""
    parser.add_argument("--runs", type=int, default=3, help="how often to run recordmill")
    parser.add_argument("--work_dir", help="where the temporary folder goes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.work_dir) as folder:
        yield arguments, Path(folder)
