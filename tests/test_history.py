"""Any history of edits, kills, checkouts and prunes leaves each version as a fresh build has it.

RECORDMILL_HISTORIES sets how many histories are tried.
"""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import recordmill
from recordmill import storage
from recordmill.dataset import history
from tests.helpers import read_payloads

CONVERTER = """
def convert(sample):
    for word in sample.read_bytes().decode().split():
        yield {"name": sample.name, "word": word}
"""
LAYOUTS = [
    {},
    {"shards": 2},
    {"shards": "auto"},
    {"compression": "gzip"},
    {"shard_size": "10kB"},
    {"shuffle": "records"},
]
choices = strategies.integers(0, 1000)


class Killed(Exception):
    pass


def by_tensorflow(folder):
    """Returns each record with its split, from the documented names."""
    return sorted(
        (path.name.partition("-")[0], payload)
        for path in Path(folder).glob("*-of-*")
        for payload in read_payloads([path], "GZIP" if path.suffix == ".gz" else "")
    )


class Lab(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.out = self.folder / "out"
        (self.folder / "in").mkdir()
        (self.folder / "words.py").write_text(CONVERTER)
        self.counter, self.layout = itertools.count(), {}
        self.splits, self.versions, self.readers = {}, {}, []

    def teardown(self):
        shutil.rmtree(self.folder)

    @property
    def inputs(self):
        return sorted((self.folder / "in").iterdir())

    @property
    def dataset(self):
        return history.find_dataset(str(self.out))

    def new_path(self):
        return self.folder / f"in/n{next(self.counter)}"

    def write(self, path):
        number = next(self.counter)
        path.write_text(" ".join(f"{number}.{at}" * 500 for at in range(1 + number % 3)))

    def build(self, out, **fields):
        config = recordmill.BuildConfig(
            inputs=self.folder / "in",
            convert=f"{self.folder}/words.py:convert",
            output_dir=out,
            max_shrink=1,
            **fields,
        )
        return recordmill.run(config, ["--direct_num_workers=1"])

    def update(self):
        number = self.build(self.out, train_size=0.5, **self.layout).dataset_version
        for split in "train", "test":
            with contextlib.suppress(recordmill.RecordmillError):
                for record in recordmill.RecordReader(self.out, split=split, decode="schema"):
                    assert self.splits.setdefault(record["name"], split) == split

        table, fresh = self.folder / "splits.csv", self.folder / "fresh"
        rows = "".join(f"{path.name},{self.splits[path.name]}\n" for path in self.inputs)
        table.write_text(f"file,split\n{rows}")
        self.build(fresh, samples=table, split_column="split")
        assert self.versions.setdefault(number, by_tensorflow(fresh)) == by_tensorflow(fresh)
        assert by_tensorflow(self.out) == self.versions[number]
        shutil.rmtree(fresh)

    @initialize(layout=strategies.sampled_from(LAYOUTS))
    def start(self, layout):
        self.layout = layout
        for _ in range(8):
            self.write(self.new_path())
        self.update()

    @rule()
    def add(self):
        self.write(self.new_path())
        self.update()

    @rule(choice=choices)
    def change(self, choice):
        path = self.inputs[choice % len(self.inputs)]
        before = path.stat()
        self.write(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        self.update()

    @rule(choice=choices)
    def rename(self, choice):
        path, new = self.inputs[choice % len(self.inputs)], self.new_path()
        self.splits[new.name] = self.splits[path.name]
        path.rename(new)
        self.update()

    @precondition(lambda self: len(self.inputs) > 6)
    @rule(choice=choices)
    def remove(self, choice):
        self.inputs[choice % len(self.inputs)].unlink()
        self.update()

    @rule(layout=strategies.sampled_from(LAYOUTS))
    def change_a_setting(self, layout):
        self.layout = layout
        self.update()

    @rule(links=strategies.integers(0, 6))
    def kill(self, links):
        """In the commit, before or after the version's file. test_kills.py kills real processes."""
        left, link = iter(range(links)), storage.link

        def link_until_killed(source, target):
            if next(left, None) is None:
                raise Killed
            link(source, target)

        self.write(self.new_path())
        killing = mock.patch.object(storage, "link", link_until_killed)
        with killing, contextlib.suppress(recordmill.RecordmillError):
            self.build(self.out, train_size=0.5, **self.layout)
        left_behind = recordmill.RecordReader(self.out)
        number, payloads = left_behind.version, sorted(left_behind)
        self.update()
        assert payloads == sorted(payload for _, payload in self.versions[number])

    @rule(choice=choices)
    def check_out(self, choice):
        wanted = sorted(self.versions)[choice % len(self.versions)]
        number = history.check_out(self.dataset, wanted).dataset_version
        self.versions[number] = self.versions[wanted]
        assert by_tensorflow(self.out) == self.versions[wanted]

    @rule(keep=strategies.integers(1, 3))
    def prune(self, keep):
        history.prune(self.dataset, keep)
        self.versions = dict(sorted(self.versions.items())[-keep:])

    @rule()
    def hold_a_reader(self):
        reader = recordmill.RecordReader(self.out)
        self.readers.append((reader, list(reader)))

    @invariant()
    def every_version_and_every_reader_has_its_records(self):
        listed = history.describe_versions(self.dataset)
        assert [each["version"] for each in listed] == sorted(self.versions)
        for number, records in self.versions.items():
            found = sorted(recordmill.RecordReader(self.out, version=number))
            assert found == sorted(payload for _, payload in records)
        for reader, payloads in self.readers:
            reader.close()
            if reader.version in self.versions:
                assert reader[:] == payloads
                continue
            try:
                assert reader[:] == payloads
            except recordmill.RecordmillError as error:
                assert "pruned" in str(error)  # noqa: PT017


HISTORIES = int(os.environ.get("RECORDMILL_HISTORIES", 3))
TestLab = pytest.mark.slow(pytest.mark.timeout(100 * HISTORIES)(Lab.TestCase))
TestLab.settings = settings(
    max_examples=HISTORIES,
    stateful_step_count=10,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
