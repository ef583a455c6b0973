"""Several hosts on this machine: namespaces on one bridge, with no route to anywhere else."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.helpers import RECORDMILL, run_process
from tests.runners.servers import server, wait_until

ADDRESSES = {
    name: f"10.77.0.{number}" for number, name in enumerate(["login", "head", "node1", "node2"], 1)
}


def need(condition, what):
    if not condition:
        message = f"NOT TESTED: the cluster tests need {what}"
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


class Host:
    """Has its own name, network and mounts. They last as long as a process is in them."""

    def __init__(self, name, folder, stack):
        self.name, self.address, self._folder, self._stack = name, ADDRESSES[name], folder, stack
        self.variables = {"OWN_HOSTS": " ".join(["0.0.0.0", *ADDRESSES, *ADDRESSES.values()])}
        command = ["unshare", "--net", "--uts", "--mount", "sleep", "infinity"]
        self.pid = stack.enter_context(server(command, folder / f"{name}.log")).pid
        wait_until(lambda: psutil.Process(self.pid).name() == "sleep")
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        stack.callback(self.kill_all)
        self.run("hostname", name)
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run("ip", "link", "set", "dev", "lo", "up")

    def command(self, *words, folder="/", **variables):
        settings = [f"{name}={value}" for name, value in (self.variables | variables).items()]
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={folder}", *settings, *map(str, words)]

    def run(self, *words, expect=0, **options):
        return run_process(command=self.command(*words, **options), expect=expect)

    def recordmill(self, *words, **options):
        return self.run(*RECORDMILL, *words, **options)

    @contextlib.contextmanager
    def driver(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = self.command(*RECORDMILL, *words, "--json", **options)
        with subprocess.Popen(command, **pipes, start_new_session=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def start(self, label, *words, **options):
        """Returns a daemon's process and its log."""
        log = self._folder / f"{self.name}-{label}.log"
        return self._stack.enter_context(server(self.command(*words, **options), log)), log

    def hide(self, folder):
        self.run("mount", "--types", "tmpfs", "tmpfs", folder)

    def set_link(self, state):
        self.run("ip", "link", "set", "dev", "eth0", state)

    def processes(self):
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace:
                    yield process

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def own_network(folder):
    """Yields the hosts by name."""
    need(all(map(shutil.which, ["ip", "unshare", "nsenter"])), "iproute2 and util-linux")
    trial = subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True)
    need(trial.returncode == 0, "the right to make namespaces, which root has")
    rows = [f"{address} {name}" for name, address in ADDRESSES.items()]
    (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *rows, ""]))
    with contextlib.ExitStack() as stack:
        login, *others = hosts = [Host(name, folder, stack) for name in ADDRESSES]
        login.run("ip", "link", "add", "name", "eth0", "type", "bridge")
        for host in others:
            peer = "peer", "name", "eth0", "netns", host.pid
            login.run("ip", "link", "add", "name", host.name, "type", "veth", *peer)
            login.run("ip", "link", "set", "dev", host.name, "master", "eth0", "up")
        for host in hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.set_link("up")
        yield {host.name: host for host in hosts}


class Dask:
    """A scheduler on `head`, started as a user would."""

    def __init__(self, hosts, **variables):
        self.hosts, self.login, head = hosts, hosts["login"], hosts["head"]
        self.address = f"tcp://{head.address}:8786"
        self.flags = ["--runner=DaskRunner", f"--dask_client_address={self.address}"]
        command = [sys.executable, "-m", "dask", "scheduler", "--host", head.address]
        self.scheduler, self.log = head.start("scheduler", *command, "--no-dashboard", **variables)

    def joined(self):
        return self.log.read_text().count("Starting worker compute stream")

    def start_workers(self, *names, threads=1, **variables):
        expected = self.joined() + len(names)
        command = [sys.executable, "-m", "dask", "worker", self.address, "--no-dashboard"]
        command += [f"--nthreads={threads}", "--memory-limit=2GB"]
        workers = [
            self.hosts[name].start(f"worker{expected}", *command, **variables)[0] for name in names
        ]
        wait_until(lambda: self.joined() >= expected)
        return workers


def start_slurm(hosts, folder, cores=2):
    """Starts a controller on `head`, and two nodes. Returns a function that asks the queue."""
    need(all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])), "SLURM and munge")
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "head",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,requeue_delay=1",
        "SlurmdParameters": "config_overrides",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "MailProg": shutil.which("true"),
        "KillWait": 5,
        "NodeName": f"node[1-2] CPUs={cores} RealMemory=16000",
        "PartitionName": "short Nodes=ALL Default=YES State=UP",
    }
    (folder / "slurm.conf").write_text("".join(f"{a}={b}\n" for a, b in settings.items()))
    for host in hosts.values():
        host.variables["SLURM_CONF"] = folder / "slurm.conf"
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    hosts["head"].start("munge", "munged", "-F", "--force", f"--socket={folder}/munge", *files)
    wait_until((folder / "munge").exists)
    hosts["head"].start("controller", "slurmctld", "-D")
    for name in ("node1", "node2"):
        (folder / name).mkdir()
        hosts[name].start("slurmd", "slurmd", "-D")

    def ask(*words):
        return hosts["login"].run(*words, "--noheader").stdout.split()

    wait_until(lambda: ask("sinfo", "--Node", "--format=%T") == ["idle"] * 2)
    return lambda *flags: ask("squeue", "--format=%i", *flags)
