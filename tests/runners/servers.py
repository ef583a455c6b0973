"""The servers that the runner tests start, all on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.helpers import ROOT

TOOLS = Path(os.environ.get("RECORDMILL_TOOLS", ROOT / ".cache/tools"))
LOOPBACK = "127.0.0.1"


def tool(pattern):
    found = sorted(TOOLS.glob(pattern))
    if not found:
        pytest.skip(f"NOT TESTED: make test-runners could not fetch {pattern}")
    return found[-1]


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def get(url):
    with urllib.request.urlopen(url, timeout=5) as response:
        return response.read()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


@contextlib.contextmanager
def server(command, log):
    with open(log, "w") as output:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def flink_cluster(folder):
    """Yields the address of a standalone JobManager that has one TaskManager with two slots."""
    libraries = tool("flink/**/lib/flink-dist*.jar").parent
    port = free_port()
    hosts = ["jobmanager.bind-host", "jobmanager.rpc.address", "rest.address", "rest.bind-address"]
    config = dict.fromkeys([*hosts, "taskmanager.bind-host", "taskmanager.host"], LOOPBACK) | {
        "rest.port": port,
        "jobmanager.rpc.port": free_port(),
        "io.tmp.dirs": str(folder),
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 3,
        "taskmanager.numberOfTaskSlots": 2,
        # Flink's start scripts work these out, but the libraries come without them.
        "taskmanager.cpu.cores": 2,
        "taskmanager.memory.framework.heap.size": "128m",
        "taskmanager.memory.framework.off-heap.size": "128m",
        "taskmanager.memory.task.heap.size": "1024m",
        "taskmanager.memory.task.off-heap.size": "256m",
        "taskmanager.memory.managed.size": "512m",
        "taskmanager.memory.network.min": "256m",
        "taskmanager.memory.network.max": "256m",
        "taskmanager.memory.jvm-metaspace.size": "512m",
        "taskmanager.memory.jvm-overhead.min": "192m",
        "taskmanager.memory.jvm-overhead.max": "192m",
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    opens = [f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("lang", "nio", "util")]
    with contextlib.ExitStack() as servers:
        for main in (
            "entrypoint.StandaloneSessionClusterEntrypoint",
            "taskexecutor.TaskManagerRunner",
        ):
            java = ["java", "-Xmx1152m", *opens, "-cp", libraries / "*"]
            command = [*java, f"org.apache.flink.runtime.{main}", "--configDir", folder]
            servers.enter_context(server(command, folder / f"{main}.log"))
        address = f"{LOOPBACK}:{port}"
        wait_until(lambda: json.loads(get(f"http://{address}/overview"))["slots-total"] == 2)
        yield address
