"""Outputs on disks that refuse some calls, as network and FUSE file systems do."""

import errno
import fcntl
import os
import stat

import pytest

from tests.cases import CASES, comparable, make_inputs
from tests.helpers import coordinates_command, data_files, snapshot

ENOTSUPP = 524


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def fail_to_sync(monkeypatch, number, is_kind):
    def fsync(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            failing(number)()

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize(("case", "number"), [("pairs", ENOTSUPP), ("facies", errno.ENOSYS)])
def test_a_disk_with_only_the_plainest_calls(case, number, cli, tmp_path, monkeypatch):
    make_inputs(tmp_path / "in", is_small=True)
    cli(*CASES[case]("in", "plain"), "--direct_num_workers=1")
    monkeypatch.setattr(fcntl, "flock", failing(number))
    for name in ("fsync", "link", "posix_fadvise", "posix_fallocate"):
        monkeypatch.setattr(os, name, failing(number), raising=False)
    cli(*CASES[case]("in", "out"), "--direct_num_workers=1")
    found, expected = (comparable(case, snapshot(tmp_path / out)) for out in ("out", "plain"))
    assert found == expected


def test_a_disk_that_forbids_syncing_a_folder(cli, tmp_path, monkeypatch):
    fail_to_sync(monkeypatch, errno.EACCES, stat.S_ISDIR)
    cli(*coordinates_command(tmp_path), "--direct_num_workers=1")
    cli("verify", tmp_path / "out")


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_write_that_fails_late_is_not_published(number, cli, tmp_path, monkeypatch):
    fail_to_sync(monkeypatch, number, stat.S_ISREG)
    failure = cli(*coordinates_command(tmp_path), "--direct_num_workers=1", expect=1)
    assert os.strerror(number) in failure.err
    assert not data_files(tmp_path / "out")
