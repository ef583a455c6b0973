"""Finding a user's inputs, and handing one to their converter."""

import contextlib
import glob
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from recordmill import storage
from recordmill.dataset.outputs import read_output
from recordmill.engine.result import Result
from recordmill.errors import InputError, Reject
from recordmill.formats.arrays import FOLDER_SUFFIXES, Array
from recordmill.formats.folders import files_below
from recordmill.inputs.input import Input
from recordmill.inputs.listing import glob_files, link_notes, matches_glob, name_reject, split_glob
from recordmill.jobs.build.arrays import open_as_meant
from recordmill.schemas.build import BuildConfig, DatasetConfig
from recordmill.storage import FileInfo


class Sample:
    """One input, as a converter gets it. Make one yourself to try a converter."""

    def __init__(
        self, path: str | os.PathLike[str], name: str = "", row: Mapping[str, Any] | None = None
    ) -> None:
        self._source, self._row = os.fspath(path), row or {}
        self._name = name or storage.split(self._source)[1]
        self._apply_exif: bool | None = None

    @property
    def name(self) -> str:
        """Its path below the folder that all of `--inputs` share, with forward slashes."""
        return self._name

    @property
    def path(self) -> str:
        """A path on this machine."""
        return self._source

    @property
    def row(self) -> Mapping[str, Any]:
        """Its row of the samples table. Empty without one."""
        return self._row

    def read_bytes(self) -> bytes:
        return storage.read_bytes(self._source)

    def open_array(
        self,
        name: str = "",
        axes: str | None = None,
        *,
        is_mask: bool | None = None,
        apply_exif: bool | None = None,
    ) -> Array:
        """As `recordmill.open_array`. In an object store, only the boxes that are read travel.

        A palette image needs `is_mask`: True for its indices, and False for its colours. An image
        with an EXIF turn needs `apply_exif`, or the flag of that name.
        """
        path = f"{self._source}:{name}" if name else self._source
        apply_exif = self._apply_exif if apply_exif is None else apply_exif
        return open_as_meant(path, axes, is_mask, apply_exif)

    def __repr__(self) -> str:
        return f"Sample({self._source!r})"


class Row(Sample, Mapping[str, Any]):
    """One row of a container. It is a mapping of its columns, and `row` is the same."""

    def __init__(self, path: str, name: str, row: Mapping[str, Any]) -> None:
        super().__init__(path, name, row)
        self.has_told_its_name = False

    @property
    def name(self) -> str:
        """Its --name_column, or else its file and its number, such as `table.parquet#0`."""
        self.has_told_its_name = True
        return self._name

    def __getitem__(self, column: str) -> Any:
        return self._row[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __repr__(self) -> str:
        return f"Row({self.name!r}, {dict(self)!r})"


class _RemoteSample(Sample):
    """It is copied into a folder when its path is first asked for."""

    def __init__(self, each: Input, folder: str) -> None:
        super().__init__(each.path, each.name, each.row)
        own = storage.join(each.path, "")
        self._waiting = [file for file in each.files if storage.join(file.path, "").startswith(own)]
        self._folder = folder

    @property
    def path(self) -> str:
        parent, name = storage.split(self._source)
        while self._waiting:
            source = self._waiting[-1].path
            parts = source.removeprefix(parent).strip("/").split("/")
            if ".." in parts:
                raise InputError(source, "its name leads out of its folder.", "Rename it.")
            target = os.path.join(self._folder, *parts)
            with storage.open_file(source) as remote, storage.create(target) as copy:
                shutil.copyfileobj(remote, copy, 16 << 20)
            self._waiting.pop()
        return os.path.join(self._folder, name)


@contextlib.contextmanager
def sample_of(each: Input, config: DatasetConfig, temp_folder: str | None) -> Iterator[Sample]:
    with contextlib.ExitStack() as stack:
        if isinstance(config, BuildConfig) and config.rows:
            sample: Sample = Row(each.files[0].path, each.name, each.row or {})
        elif storage.is_url(each.path):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=temp_folder))
            sample = _RemoteSample(each, folder)
        else:
            sample = Sample(each.path, each.name, each.row)
        sample._apply_exif = config.apply_exif
        yield sample


def _matches(pattern: str, notes: list[str]) -> tuple[str, dict[str, FileInfo | None]]:
    """Returns the folder that names start from, and the matches. A folder has None."""
    pattern = pattern.rstrip("/") or "/"
    parent = storage.split(pattern)[0]
    file = storage.stat(pattern)
    if file:
        return parent, {pattern: file}
    if pattern.lower().endswith(FOLDER_SUFFIXES) and any(
        storage.list_files(pattern, recursive=True)
    ):
        return parent, {pattern: None}
    tree = storage.walk(pattern)
    if tree.files or not glob.has_magic(pattern):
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
    # Taken out one by one, here and below, so that a million are not held twice.
    while tree.files:
        name, file = tree.files.popitem()
        parts = name.split("/")
        for depth in range(1, len(parts) + 1):
            is_file = depth == len(parts)
            is_whole = (
                is_file or takes_folders or parts[depth - 1].lower().endswith(FOLDER_SUFFIXES)
            )
            if is_whole and matches_glob(parts[:depth], wanted):
                path = file.path if is_file else storage.join(root, *parts[:depth])
                found[path] = file if is_file else None
                break
    return root, found


def find_samples(config: DatasetConfig, result: Result) -> tuple[str, list[Input]]:
    """Returns their folder, and them in name order. The output's own files are never inputs."""
    output = read_output(config.output_dir, config.job)
    roots, found = [], dict[str, FileInfo | None]()
    for pattern in config.inputs:
        root, matches = _matches(pattern, result.notes)
        for ours in (config.output_dir, config.samples or "", *output.paths):
            matches.pop(ours, None)
        if matches:
            roots.append(root.rstrip("/").split("/"))
            found |= matches
            matches.clear()
        else:
            result.rejects.append(Reject(pattern, "no file is there.", "Check --inputs."))
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*roots, strict=False))
    shared, inputs = "".join(f"{names[0]}/" for names in levels), list[Input]()
    for path in sorted(found):
        file = found.pop(path)
        files = [file] if file else files_below(path)
        reject = next(filter(None, map(name_reject, files)), None)
        if reject:
            result.rejects.append(reject)
        else:
            inputs.append(Input(path.removeprefix(shared), tuple(files), len(inputs), place=path))
    return shared, inputs
