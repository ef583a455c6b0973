"""Finding a user's inputs, and handing one to their converter."""

import contextlib
import functools
import glob
import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.inputs import glob_files, link_notes, matches_glob, name_reject, split_glob
from recordmill.engine.outputs import read_output
from recordmill.engine.units import Input
from recordmill.errors import InputError, Reject
from recordmill.formats import storage
from recordmill.formats.storage import FileInfo
from recordmill.schemas.build import DatasetConfig

_FOLDER_STORES = (".zarr", ".n5")


class Sample:
    """One input, as a converter gets it."""

    def __init__(
        self, source: Input, cleanup: contextlib.ExitStack, temp_folder: str | None
    ) -> None:
        self._source, self._cleanup, self._temp_folder = source, cleanup, temp_folder

    @property
    def name(self) -> str:
        """Its path below the folder that all of `--inputs` share, with forward slashes."""
        return self._source.name

    @property
    def row(self) -> Mapping[str, Any]:
        """Its row of the samples table. Empty without one."""
        return self._source.row or {}

    @functools.cached_property
    def path(self) -> str:
        """A path on this machine. What is in an object store is copied when this is first used."""
        if not storage.is_url(source := self._source.path):
            return source
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._temp_folder))
        parent, name = storage.split(source)
        for file in self._source.files:
            parts = file.path.removeprefix(parent).strip("/").split("/")
            if ".." in parts:
                raise InputError(file.path, "its name leads out of its folder.", "Rename it.")
            with (
                storage.open_file(file.path) as remote,
                storage.create(os.path.join(folder, *parts)) as copy,
            ):
                shutil.copyfileobj(remote, copy, 16 << 20)
        return os.path.join(folder, name)

    def read_bytes(self) -> bytes:
        return storage.read_bytes(self._source.path)

    def __repr__(self) -> str:
        return f"Sample({self.name!r})"


def _matches(pattern: str, notes: list[str]) -> tuple[str, dict[str, FileInfo | None]]:
    """Returns the folder that names start from, and the matches. A folder has None."""
    parent = storage.split(pattern := pattern.rstrip("/") or "/")[0]
    if file := storage.stat(pattern):
        return parent, {pattern: file}
    if pattern.lower().endswith(_FOLDER_STORES) and any(
        storage.list_files(pattern, recursive=True)
    ):
        return parent, {pattern: None}
    if (tree := storage.walk(pattern)).files or not glob.has_magic(pattern):
        root, wanted = pattern, ["**"]
    else:
        root, wanted = split_glob(pattern)
        if not storage.is_url(pattern) and "**" not in wanted:
            paths = glob.glob(os.path.join(glob.escape(root), *wanted))
            folders = dict.fromkeys(filter(os.path.isdir, paths))
            return root, folders | {each.path: each for each in glob_files(pattern)}
        tree = storage.walk(root)
    notes += link_notes(tree)
    found: dict[str, FileInfo | None] = {}
    # With **, an ending such as /* would match every folder.
    takes_folders = "**" not in wanted or not wanted[-1].endswith("*")
    for name, file in tree.files.items():
        parts = name.split("/")
        for depth in range(1, len(parts) + 1):
            is_file = depth == len(parts)
            is_whole = is_file or takes_folders or parts[depth - 1].lower().endswith(_FOLDER_STORES)
            if is_whole and matches_glob(parts[:depth], wanted):
                found[storage.join(root, *parts[:depth])] = file if is_file else None
                break
    return root, found


def find_samples(config: DatasetConfig, tally: Tally) -> list[Input]:
    """Returns them in name order. The output's own files are never inputs."""
    output = read_output(config.output_dir, config.job)
    roots, found = [], dict[str, FileInfo | None]()
    for pattern in config.inputs:
        root, matches = _matches(pattern, tally.notes)
        for ours in (config.output_dir, *output.paths):
            matches.pop(ours, None)
        if matches:
            roots.append(root.rstrip("/").split("/"))
            found |= matches
        else:
            tally.rejects.append(Reject(pattern, "no file is there.", "Check --inputs."))
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*roots, strict=False))
    shared, inputs = "".join(f"{names[0]}/" for names in levels), list[Input]()
    for path, file in sorted(found.items()):
        files = [file] if file else sorted(storage.list_files(path, recursive=True))
        if reject := next(filter(None, map(name_reject, files)), None):
            tally.rejects.append(reject)
        else:
            inputs.append(Input(path.removeprefix(shared), tuple(files), len(inputs), place=path))
    return inputs
