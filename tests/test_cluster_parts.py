"""What runs on a cluster, as far as it can be tried without one. tests/runners has the rest."""

import asyncio
import datetime
import itertools
import shlex
import signal
import sys
import threading
import types

import numpy as np
import pytest
from PIL import Image

from recordmill import RecordmillError
from recordmill.formats.images.picture import unlimited
from recordmill.jobs.index import convert as indexing
from recordmill.jobs.tiles import slide_files
from recordmill.runners import options
from recordmill.runners.dask.elements import Filed, Packer, unpack
from recordmill.runners.dask.settings import BATCH_SYSTEMS
from recordmill.runners.dask.stages import Store
from tests.cases import CASES, make_inputs
from tests.helpers import coordinates_command, data_files, flip, snapshot

SLURM = ["--runner=DaskRunner", "--dask_cluster=slurm"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dask_jobs=2"], "--dask_jobs needs --runner DaskRunner"),
        (["--runner=SlurmRunner"], "--runner DaskRunner --dask_cluster slurm"),
        (["--runner=DaskRunner", "--dask_queue=short"], "Add --dask_cluster slurm"),
        ([*SLURM, "--dask_client_address=tcp://127.0.0.1:1"], "a running one is named"),
        ([*SLURM, "--dask_memory=8000"], "a size with its unit"),
        (["--runner=DaskRunner", "--dask_client_address="], "--dask_client_address is empty"),
        ([*SLURM, "--dask_partition=short"], "Did you mean --dask_queue"),
        ([*SLURM, "--dask_directives=--array=1-2"], "could not be followed"),
        ([*SLURM, "--dask_shared_dir=missing"], "--dask_shared_dir: there is no folder"),
        ([*SLURM, "--dask_jobs=0"], "a whole number from 1 on"),
        ([*SLURM, "--dask_core=2"], "Did you mean --dask_cores"),
        ([*SLURM, "--dask_account=lab\ntouch x"], "expected one word"),
        ([*SLURM, "--dask_queue=a --exclusive"], "expected one word"),
    ],
)
def test_wrong_flags(flags, words, cli, tmp_path):
    assert words in cli(*coordinates_command(tmp_path), *flags, expect=2).err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dask_directives:\n- #SBATCH --qos=short", "Put a line in quotes"),
        ("dask_directives: [--exclude=n1,n2]", "'n2' is no option"),
        ("dask_prologue:\n- echo note: x", "Put a line in quotes"),
        ("dask_prologue: cd ${SLURM_TMPDIR}", "$${SLURM_TMPDIR} stands for the text"),
        ("dask_queue: [a, b]", "expected one value"),
    ],
)
def test_keys_that_yaml_would_misread(text, words, cli, tmp_path):
    job = "job: index\npaths: in\nrunner: DaskRunner\ndask_cluster: slurm\n"
    (tmp_path / "job.yaml").write_text(job + text)
    assert words in cli("run", "job.yaml", expect=2).err


def test_a_flag_replaces_a_files_list(cli, tmp_path):
    job = "job: index\npaths: in\nrunner: DaskRunner\ndask_cluster: slurm\ndask_directives: wrong"
    (tmp_path / "job.yaml").write_text(job)
    assert "no option" not in cli("run", "job.yaml", "--dask-directives=-N1", expect=1).err


@pytest.mark.parametrize(("case", "step"), [("tiles", "_write_files"), ("index", "_index_file")])
def test_a_worker_that_outlived_its_run_publishes_no_more(case, step, cli, tmp_path, monkeypatch):
    make_inputs(tmp_path / "in", is_small=True)
    work = getattr(module := {"tiles": slide_files, "index": indexing}[case], step)

    def then_superseded(*arguments):
        result = work(*arguments)
        next(tmp_path.glob("out/.recordmill/*.staging/*/marker")).unlink()
        return result

    monkeypatch.setattr(module, step, then_superseded)
    failure = cli(*CASES[case]("in", "out"), "--direct_num_workers=1", "--json", expect=1).json
    assert failure["code"] == "superseded"
    assert len(data_files(tmp_path / "out")) <= (case == "index")


def test_a_machine_without_slurm(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    failure = cli(*coordinates_command(tmp_path), *SLURM, "--dask_host=127.0.0.1", expect=1)
    assert "There is no command sbatch here" in failure.err
    assert not snapshot(tmp_path / "out")


@pytest.fixture
def job_maker():
    """Importing dask_jobqueue replaces the handler of Ctrl-C."""
    handler = signal.getsignal(signal.SIGINT)
    from recordmill.runners.dask import batch

    signal.signal(signal.SIGINT, handler)
    return batch.job_maker


@pytest.mark.parametrize("system", [each for each in BATCH_SYSTEMS if each != "htcondor"])
def test_each_batch_system_takes_the_same_keys(system, job_maker):
    flags = ["--runner=DaskRunner", f"--dask_cluster={system.upper()}", "--dask_memory=6 GiB"]
    flags += ["--dask_queue=short", "--dask_account=lab-7", "--dask_walltime=02:30:00"]
    flags += [
        "--dask_cores=3",
        "--dask_directives=-x\n-y; touch ran",
        "--dask_prologue=module load a",
    ]
    folder = "/my 'lab' $(touch ran)"
    job = job_maker(options.dask_settings(flags), "tls://127.0.0.1:1", folder, {})("job0")
    lines = job.job_script().splitlines()
    header = "\n".join(line for line in lines if line.startswith("#"))
    assert all(word in header for word in ("short", "lab-7", "02:30:00", "touch ran"))
    *_, prologue, command = (line for line in lines if line and not line.startswith("#"))
    assert prologue == "module load a"
    assert "-y; touch ran" not in lines
    words = shlex.split(command)
    assert words[0] == sys.executable
    after = dict(itertools.pairwise(words))
    assert after["--tls-key"] == f"{folder}/key.pem"
    assert (after["--nworkers"], after["--memory-limit"]) == ("3", "2.00GiB")


def batch_job(job_maker, *flags):
    settings = options.dask_settings(["--runner=DaskRunner", *flags])
    return job_maker(settings, "tls://127.0.0.1:1", "/private", {})("job0")


@pytest.mark.parametrize(
    ("directive", "flags", "limit"),
    [
        ("--mem-per-cpu=3G", [], "3.00GiB"),
        ("--qos=short --mem-per-cpu 512 -c8", [], "1.00GiB"),
        ("--mem-per-cpu=3G", ["--dask_memory=4GiB"], "1.00GiB"),
        ("--mem=40G", [], "10.00GiB"),
        ("--mem=0", [], "0.0B"),
        ("--gpus=1 --mem-per-gpu=40G", [], "0.0B"),
    ],
)
def test_a_directive_that_names_the_memory(directive, flags, limit, job_maker):
    job = batch_job(job_maker, *SLURM, f"--dask_directives={directive}", *flags)
    lines = job.job_script().splitlines()
    headers = [line for line in lines if line.startswith("#SBATCH") and "--mem" in line]
    assert headers == [f"#SBATCH {directive}"]
    assert f"--memory-limit {limit} " in lines[-1]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Makes one that prints a text, and notes its arguments in the file `calls`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def make(name, printed=""):
        script = f'echo {name} "$@" >> calls\nprintf %s {shlex.quote(printed)}'
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return make


@pytest.mark.parametrize(
    ("system", "submit", "printed", "cancel"),
    [
        ("slurm", "sbatch", "4711", "scancel 4711"),
        ("slurm", "sbatch", "4711;far", "scancel --clusters=far 4711"),
        ("slurm", "sbatch", "Submitted batch job 4711", "scancel 4711"),
        ("pbs", "qsub", "4711.head", "qdel 4711"),
        ("sge", "qsub", 'Your job 4711 ("recordmill") has been submitted', "qdel 4711"),
        ("lsf", "bsub", "Job <4711> is submitted to queue <short>.", "bkill 4711"),
    ],
)
def test_a_banner_is_not_taken_for_the_jobs_id(
    system, submit, printed, cancel, job_maker, command, tmp_path
):
    command(submit, f"12 of 80 nodes are down.\n{printed}\nYou have 900 hours left.\n")
    command(cancel.split()[0])

    async def submit_and_cancel():
        job = batch_job(job_maker, f"--dask_cluster={system}")
        await job.start()
        await job.close()

    asyncio.run(submit_and_cancel())
    assert (tmp_path / "calls").read_text().splitlines()[-1] == cancel


@pytest.mark.parametrize("minutes", [-600, 5, 600])
def test_credentials_from_a_machine_whose_clock_differs(minutes, tmp_path, monkeypatch):
    from distributed import comm

    from recordmill.runners.dask import credentials

    its_time = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
    its_clock = types.SimpleNamespace(now=lambda _: its_time)
    its_module = types.SimpleNamespace(datetime=its_clock, UTC=datetime.UTC)
    monkeypatch.setattr(credentials, "datetime", its_module)
    credentials.write_credentials(str(tmp_path))
    security = credentials.security_of(str(tmp_path))

    async def greet(connection):
        await connection.write("welcome")
        await connection.close()

    async def join():
        as_scheduler = security.get_listen_args("scheduler")
        async with comm.listen("tls://127.0.0.1:0", greet, **as_scheduler) as listener:
            as_worker = security.get_connection_args("worker")
            connection = await comm.connect(listener.contact_address, timeout=10, **as_worker)
            greeting = await connection.read()
            await connection.close()
            return greeting

    assert asyncio.run(join()) == "welcome"


@pytest.mark.parametrize("seed", range(5))
def test_elements_come_back_as_they_were_packed(seed, tmp_path):
    rng, store, sent = np.random.default_rng(seed), Store("pairs", is_keyed=True), {}
    with Packer(str(tmp_path)) as packer:
        for key in rng.integers(0, 9, 60).tolist():
            sent.setdefault(key, []).append(value := rng.bytes(rng.integers(10 ** (seed + 1))))
            packer.add(store, (key, value))
        packed = packer.packed()
    assert {key: unpack([each for _, at, each in packed if at == key]) for key in sent} == sent
    assert sum(len(each) for *_, each in packed if isinstance(each, bytes)) < 20_000
    for filed in [each for *_, each in packed if isinstance(each, Filed)][:1]:
        flip(filed.path, filed.offset + filed.size // 2)
        with pytest.raises(RecordmillError, match="changed after it was written"):
            unpack([filed])


def test_pillows_limit_stays_lifted_until_the_last_thread_is_done():
    limit, entered, left, seen = Image.MAX_IMAGE_PIXELS, threading.Event(), threading.Event(), []

    def second():
        with unlimited():
            entered.set()
            left.wait()
            seen.append(Image.MAX_IMAGE_PIXELS)

    with unlimited():
        (thread := threading.Thread(target=second)).start()
        entered.wait()
    left.set()
    thread.join()
    assert seen == [None]
    assert limit == Image.MAX_IMAGE_PIXELS is not None
