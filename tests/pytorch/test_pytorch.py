"""With real PyTorch, which `make test-torch` installs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import recordmill
from recordmill.jobs.pairs.demo import pair_commands
from tests.helpers import ROOT
from tests.test_manual import examples

STEPS = 9


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch") / "data"
    records = (
        {"n": at, "x": np.full(4, at, "f4"), "name": f"r{at}", "list": np.arange(at % 3)}
        for at in range(100)
    )
    recordmill.write(records, folder, shards=3)
    return folder


def torchrun(ranks, data, folder, kind, last_step=0):
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("train.py"), data, folder, kind, str(last_step)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, start_new_session=True
    )
    assert bool(done.returncode) == bool(last_step), done.stderr
    return list(map(json.loads, (folder / "batches").read_text().splitlines()))


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return torchrun(2, data, tmp_path_factory.mktemp("unbroken"), "plain")


@pytest.mark.parametrize("kind", ["plain", "stateful"])
def test_two_ranks_are_killed_and_one_goes_on(data, unbroken, tmp_path, kind):
    assert len(unbroken) == 3 * STEPS
    assert {n for batch in unbroken[:STEPS] for n in batch} == set(range(100))
    assert torchrun(2, data, tmp_path, kind, STEPS + 3) == unbroken[: STEPS + 3]
    assert torchrun(1, data, tmp_path, kind) == unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_the_end_of_an_epoch(data, workers):
    def make():
        reader = recordmill.RecordReader(data, features=["n"])
        sampler = recordmill.Sampler(reader, 12)
        return sampler, StatefulDataLoader(reader, batch_sampler=sampler, num_workers=workers)

    sampler, loader = make()
    within = [loader.state_dict() for _ in loader][-1]
    after = loader.state_dict()
    sampler.set_epoch(1)
    expected = [batch["n"].tolist() for batch in loader]
    for state in within, after:
        sampler, loader = make()
        loader.load_state_dict(state)
        sampler.set_epoch(1)
        assert [batch["n"].tolist() for batch in loader] == expected


def with_its_process(record):
    return record | {"process": os.getpid(), "large": torch.full((1 << 16,), float(record["n"]))}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_tensors_and_text(data, start, tmp_path):
    reader = recordmill.RecordReader(data, transform=with_its_process, cache_dir=tmp_path)
    sampler = recordmill.Sampler(reader, 10)
    loader = DataLoader(
        reader,
        batch_sampler=sampler,
        collate_fn=recordmill.collate,
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=True,
    )
    orders = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        orders.append([])
        for batch in loader:
            numbers = batch["n"].tolist()
            orders[-1] += numbers
            assert batch["name"] == [f"r{at}" for at in numbers]
            assert [len(each) for each in batch["list"]] == [at % 3 for at in numbers]
            assert torch.equal(batch["x"][:, 0], batch["large"][:, 0])
            assert os.getpid() not in batch["process"]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(100))


def test_the_manuals_examples(cli):
    for command in pair_commands("."):
        cli(*command)
    names = {}
    for example in examples(ROOT / "docs/pytorch.md"):
        exec(example, names)
    assert names["loss"] < 1.2
    assert names["sampler"].epoch == 3


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_long_bytes_reach_the_loop_whole(start, tmp_path):
    files = [os.urandom(200_000 + at) for at in range(12)]
    recordmill.write(({"file": each, "at": at} for at, each in enumerate(files)), tmp_path / "out")
    reader = recordmill.RecordReader(tmp_path / "out", decode="schema")
    loader = DataLoader(
        reader, 5, collate_fn=recordmill.collate, num_workers=2, multiprocessing_context=start
    )
    pairs = (
        pair for each in loader for pair in zip(each["at"].tolist(), each["file"], strict=True)
    )
    assert dict(pairs) == dict(enumerate(files))
