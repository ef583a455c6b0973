"""Each job on a Dask cluster on this machine beside its local run, and what in it is serial."""

import argparse
import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import distributed
import numpy as np
import psutil
from PIL import Image

from benchmarks import scale
from benchmarks.build import CONVERTER
from benchmarks.measure import REAL_DATA, RECORDMILL, Measurement, benchmark, measure
from benchmarks.pairs import RATIOS
from benchmarks.scale import Case

WORKERS = 2
STAGE = re.compile(r"Stage (.*): (\d+) groups in (\d+) tasks, (\S+) s of work in \S+ s, (\S+) s of")
# One worker does these, whatever the size of the job.
SERIAL = re.compile(r"Impulse$|Gather$|/WriteImpl/")


def coordinates(inputs: Path, out: Path, times: int) -> Case:
    volume = f"{REAL_DATA}/volumes/fib25_partitions.h5:af"
    volumes = ",".join(f"v{number}:{volume}" for number in range(10 * times))
    flags = [f"--partition_volumes={volumes}", f"--coordinate_output={out}/coords.gz"]
    return f"FIB-25 under {10 * times} names", [*flags, "--margin=24,24,24"]


def build(inputs: Path, out: Path, times: int) -> Case:
    (inputs / "mine.py").write_text(CONVERTER)
    for number in range(2000 * times):
        rows = np.random.default_rng(number).random((1000, 16), np.float32)
        np.save(inputs / f"{number}.npy", rows)
    flags = [f"--inputs={inputs}/*.npy", f"--convert={inputs}/mine.py:convert"]
    return f"{2 * times} million records", [*flags, f"--output_dir={out}"]


def pairs_tiny(inputs: Path, out: Path, times: int) -> Case:
    """Shows the serial time for each input, which does not depend on its size."""
    Image.new("L", (8, 8), 1).save(buffer := io.BytesIO(), "PNG")
    for number in range(50_000 * times):
        (inputs / f"{number}.png").write_bytes(buffer.getvalue() + b"%d" % number)
        (inputs / f"{number}_mask.png").write_bytes(buffer.getvalue())
    flags = [f"--image_dir={inputs}", f"--output_dir={out}", "--image_suffix=.png", *RATIOS]
    return f"{50_000 * times:,} pairs of 8 x 8", flags


CASES = [coordinates, build, *scale.CASES, pairs_tiny]


@contextlib.contextmanager
def dask_cluster(file: Path) -> Iterator[psutil.Process]:
    """Yields its scheduler. The workers are new, so a run pays for their imports."""
    common = [f"--scheduler-file={file}", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
    workers = ["worker", f"--nworkers={WORKERS}", "--nthreads=1", "--memory-limit=2GB"]
    quiet = {"stderr": subprocess.DEVNULL, "start_new_session": True}
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *words, *common], **quiet)
        for words in (["scheduler", "--port=0"], workers)
    ]
    try:
        with distributed.Client(scheduler_file=str(file)) as client:
            client.wait_for_workers(WORKERS, timeout=60)
        yield psutil.Process(processes[0].pid)
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        file.unlink()


def breakdown(run: Measurement, scheduler_seconds: float) -> str:
    stages = [(name, *map(float, figures)) for name, *figures in STAGE.findall(run.stderr)]
    driver = sum(map(float, re.findall(r"took the driver (\S+) s", run.stderr)))
    one_worker = sum(stage[3] for stage in stages if SERIAL.search(stage[0]))
    groups, tasks, work, steering = (sum(stage[at] for stage in stages) for at in range(1, 5))
    return (
        f"  {groups:.0f} tasks in {tasks:.0f} of Dask's; parallel {work - one_worker:.1f} s; "
        f"serial {driver:.2f} s on the driver and {one_worker:.2f} s on one worker; CPU while "
        f"stages ran {steering:.2f} s on the driver and {scheduler_seconds:.2f} s on the scheduler"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[case.__name__ for case in CASES])
    parser.add_argument("--times", type=int, default=1, help="multiplies the inputs")
    parser.add_argument("--stages", action="store_true", help="print every stage's time")
    with benchmark(parser) as (arguments, folder):
        out, file = folder / "out", folder / "scheduler.json"

        def run(*flags: object) -> Measurement:
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            return measure([*RECORDMILL, *flags])

        for case in (case for case in CASES if case.__name__ in arguments.jobs):
            (inputs := folder / "in").mkdir()
            size, flags = case(inputs, out, arguments.times)
            flags, local, remote = [case.__name__.partition("_")[0], *flags], [], []
            for _ in range(arguments.runs):
                local.append(run(*flags, f"--direct_num_workers={WORKERS}").seconds)
                with dask_cluster(file) as scheduler:
                    before = sum(scheduler.cpu_times()[:2])
                    on_dask = "--runner=DaskRunner", f"--dask_scheduler_file={file}", "--verbose"
                    result = run(*flags, *on_dask)
                    spent = sum(scheduler.cpu_times()[:2]) - before
                    remote.append((result.seconds, spent, scheduler.memory_info().rss, result))
            here = sorted(local)[len(local) // 2]
            there, spent, memory, result = sorted(remote, key=lambda each: each[0])[
                len(remote) // 2
            ]
            print(
                f"{case.__name__}, {size}: local {here:.1f} s, Dask {there:.1f} s, "
                f"{there / here:.2f}x; driver {result.peak_bytes / 1e9:.2f} GB, "
                f"scheduler {memory / 1e9:.2f} GB\n{breakdown(result, spent)}",
                flush=True,
            )
            if arguments.stages:
                print("\n".join(re.findall(r"Stage .*|:[^:]* took the driver .*", result.stderr)))
            shutil.rmtree(inputs)


if __name__ == "__main__":
    main()
