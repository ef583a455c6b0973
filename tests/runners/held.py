"""A job that stays in mid-run for as long as a test wants."""

import numpy as np

from tests.cases import comparable
from tests.helpers import snapshot
from tests.runners.servers import wait_until

# Its paths are relative, and so the driver's. What os.access finds counts as no dependency.
CONVERTER = """
import os, socket, time
import numpy as np

def convert(sample):
    with open("calls", "a") as calls:
        print(socket.gethostname(), os.environ.get("SLURM_JOB_ID"), file=calls)
    # The trials pass, and so do the first inputs.
    if os.access("hold", os.F_OK) and len(open("calls").readlines()) > 25:
        with open("held", "a") as held:
            held.write("x")
        while os.access("hold", os.F_OK):
            time.sleep(0.05)
    time.sleep(0.2 * os.access("slow", os.F_OK))
    yield {"values": np.load(sample.path), "name": sample.name}
"""
INPUTS = 120


class HeldJob:
    def __init__(self, folder, cli):
        self.folder = folder
        (folder / "in").mkdir()
        for number in range(INPUTS):
            np.save(folder / f"in/{number}.npy", np.random.default_rng(number).random(500))
        (folder / "mine.py").write_text(CONVERTER)
        self.command = ["build", "--inputs=in/*.npy", "--convert=mine.py:convert", "--shards=3"]
        cli(*self.command, "--output_dir=local", "--direct_num_workers=1")
        self.command.append("--output_dir=out")
        (folder / "calls").write_text("")
        (folder / "hold").touch()

    def calls(self):
        return [line.split() for line in (self.folder / "calls").read_text().splitlines()]

    def wait_until_held(self, tasks=2):
        wait_until(lambda: (self.folder / "held").stat().st_size >= tasks)

    def release(self):
        (self.folder / "hold").unlink()

    def assert_as_local(self):
        found, expected = (snapshot(self.folder / name) for name in ("out", "local"))
        assert comparable("", found) == comparable("", expected)
