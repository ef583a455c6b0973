"""Tar and zip. Members that share a stem are one row, with a column for each ending.

Members are read into memory. Their names are text, and are never taken for paths.
"""

import contextlib
import io
import math
import posixpath
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.errors import InputError, some_of
from recordmill.formats import images
from recordmill.formats.arrays.raw import npy_header
from recordmill.formats.columns.rows import IMAGE, NAME, Rows
from recordmill.formats.containers.base import BATCH_BYTES, Container, inflated, range_bytes
from recordmill.formats.containers.json_lines import parse_json
from recordmill.formats.files import NPY_ERRORS, kept_open
from recordmill.formats.suffixes import one_spelling
from recordmill.formats.tfrecord.scan import check_expansion
from recordmill.storage.base import is_hidden

KEY = "__key__"
_TEXT = ("txt", "text", "transcript", "caption")
_WHOLE_NUMBERS = ("cls", "cls2", "class", "index", "inx", "id")
_BYTES_PER_MEMBER = 1024
_FEW_ENDINGS = 8


class Member(NamedTuple):
    name: str
    size: int
    place: int
    """Where its bytes start in a tar file, or its number in a zip file."""


Row = tuple[str, dict[str, Member]]
"""A stem, and its members by their endings."""


def _stem_and_ending(name: str, at_the_last_dot: bool) -> tuple[str, str]:
    folder, base = posixpath.split(name)
    stem, _, ending = base.rpartition(".") if at_the_last_dot else base.partition(".")
    if "." not in base:
        stem, ending = base, "bytes"
    return posixpath.join(folder, stem), one_spelling(ending.lower())


def _has_dots_in_stems(names: Iterable[str]) -> bool:
    """WebDataset cuts at the first dot, which would make a column of each `scan.0017.png`."""
    parts = [_stem_and_ending(name, False) for name in names]
    return len({ending for _, ending in parts}) > max(_FEW_ENDINGS, len({s for s, _ in parts}) // 2)


def _array(data: bytes) -> Any:
    """Checks the header's shape against the size first, since NumPy would reserve the memory."""
    shape, _, dtype = npy_header(io.BytesIO(data))
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError("it ends early")
    return np.load(io.BytesIO(data), allow_pickle=False)[()]


def _value(data: bytes, ending: str, declared: str | None) -> Any:
    suffix = ending.rpartition(".")[2]
    if declared in ("bytes", "image"):
        return data
    if suffix in _TEXT or declared == "text":
        return data.decode("utf-8-sig")
    if suffix in _WHOLE_NUMBERS:
        return int(data)
    if suffix == "json":
        return parse_json(data.decode("utf-8-sig"))
    return _array(data) if suffix == "npy" else data


class Archive(Container):
    def members(self) -> Iterator[Member]:
        raise NotImplementedError

    def contents(self, members: Sequence[Member]) -> Iterator[bytes]:
        """Is given them in the order of their places."""
        raise NotImplementedError

    def ranges(self) -> Iterator[list[Row]]:
        members = [
            each._replace(name=each.name.removeprefix("./"))
            for each in self.members()
            if not any(is_hidden(part) for part in each.name.split("/") if part.strip("."))
        ]
        at_the_last_dot = _has_dots_in_stems(each.name for each in members)
        rows: dict[str, dict[str, Member]] = {}
        for member in members:
            stem, ending = _stem_and_ending(member.name, at_the_last_dot)
            first = rows.setdefault(stem, {}).setdefault(ending, member)
            if first is not member:
                reason = f"two members are named {some_of(sorted({first.name, member.name}))}."
                raise InputError(self.path, reason, "Make it again, with one of the two.")
        for stem, own in rows.items():
            rows[stem] = own = {ending: each for ending, each in own.items() if self.wants(ending)}
            self.check_row_bytes(sum(each.size for each in own.values()), f"the row {stem[:200]}")
        return runs_of(rows.items(), _row_bytes, range_bytes(sum(map(_row_bytes, rows.items()))))

    def _record(self, row: Row, contents: Mapping[int, bytes]) -> dict[str, Any] | str:
        stem, members = row
        record: dict[str, Any] = {KEY: stem}
        for ending, member in sorted(members.items()):
            try:
                declared = self.reading.declared.get(ending)
                record[ending] = _value(contents[member.place], ending, declared)
            except (*NPY_ERRORS, RecursionError) as error:
                return f"its member {member.name} cannot be read as {ending}: {str(error)[:200]}."
        return record

    def read(self, row_range: list[Row]) -> Iterator[Rows]:
        members = {each.place: each for _, own in row_range for each in own.values()}
        in_order = [members[place] for place in sorted(members)]
        contents = dict(zip(sorted(members), self.contents(in_order), strict=True))
        for some in runs_of(row_range, _row_bytes, BATCH_BYTES):
            rows = self.rows_of([self._record(row, contents) for row in some])
            pictures = (name for name in rows.columns if f".{name}".endswith(images.SUFFIXES))
            rows.meanings |= dict.fromkeys(pictures, IMAGE) | {KEY: NAME}
            yield rows


def _row_bytes(row: Row) -> int:
    return _BYTES_PER_MEMBER + sum(member.size for member in row[1].values())


class Tar(Archive):
    """A gzip file cannot be entered in its middle, so each worker inflates up to its range."""

    def _entries(self) -> Iterator[tarfile.TarInfo]:
        with inflated(self.path) as (content, stored), tarfile.open(None, "r:", content) as archive:
            for entry in archive:
                self.check_row_bytes(entry.size, f"its member {entry.name[:200]}")
                end = entry.offset_data + entry.size
                check_expansion(self.path, end, self.size, self.reading.max_expansion)
                yield entry
            # Python's module takes a cut or a damaged header for the end.
            content.seek(archive.offset)
            if content.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise self.damaged(f"neither a member nor its end is at byte {archive.offset:,}")
            while rest := content.read(BATCH_BYTES):
                check_expansion(
                    self.path, content.tell(), stored.tell(), self.reading.max_expansion
                )
                if rest.strip(b"\0"):
                    raise self.damaged("data follows its end, as if two archives were joined")

    def members(self) -> Iterator[Member]:
        files, links = {}, {}
        for entry in self._entries():
            if entry.issparse():
                reason = f"its member {entry.name} is stored as a sparse file."
                raise InputError(self.path, reason, "Make it again, without --sparse.")
            if entry.isfile():
                member = Member(entry.name, entry.size, entry.offset_data)
                files[posixpath.normpath(entry.name)] = member
                yield member
            elif entry.islnk() or entry.issym():
                folder = posixpath.dirname(entry.name) if entry.issym() else ""
                links[entry.name] = posixpath.normpath(posixpath.join(folder, entry.linkname))
        for name, target in links.items():
            if target not in files:
                reason = f"its member {name} is a link to {target}, which is no file within it."
                raise InputError(self.path, reason, "Make it again, with tar --dereference.")
            yield files[target]._replace(name=name)

    def contents(self, members: Sequence[Member]) -> Iterator[bytes]:
        with kept_open(inflated, self.path) as (content, _):
            for member in members:
                content.seek(member.place)
                yield content.read(member.size)


@contextlib.contextmanager
def _open_zip(path: str) -> Iterator[zipfile.ZipFile]:
    with storage.open_file(path) as file, zipfile.ZipFile(file) as archive:
        yield archive


class Zip(Archive):
    def members(self) -> Iterator[Member]:
        with kept_open(_open_zip, self.path) as archive:
            entries = archive.infolist()
        size = sum(entry.file_size for entry in entries)
        check_expansion(self.path, size, self.size, self.reading.max_expansion)
        for number, entry in enumerate(entries):
            if entry.flag_bits & 1:
                raise InputError(self.path, "it has a password.", "Make it again without one.")
            name = entry.filename.replace("\\", "/")
            if not name.endswith("/"):
                yield Member(name, entry.file_size, number)

    def contents(self, members: Sequence[Member]) -> Iterator[bytes]:
        with kept_open(_open_zip, self.path) as archive:
            for member in members:
                # With a size, since a member may inflate to more than its header says.
                with archive.open(archive.infolist()[member.place]) as content:
                    yield content.read(member.size + 1)
