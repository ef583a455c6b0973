"""A dataset's files, by whichever tool: finding its levels and labels, and reading them."""

import glob
import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError, some_of
from recordmill.formats import storage
from recordmill.formats.files import NPY_ERRORS
from recordmill.formats.storage import FileInfo
from recordmill.formats.tfrecord.arrays import wrappings
from recordmill.formats.tfrecord.framing import FOOTER, HEADER, crc32c, mask_crc
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.reading.access import checked_payload
from recordmill.reading.paths import Found
from recordmill.reading.promises import Promises, foreign, refuse_broken
from recordmill.schemas.config import absolute_path
from recordmill.schemas.facies import MAPS_SUFFIX, WELLS_SUFFIX
from recordmill.schemas.pyramids import Level
from recordmill.schemas.reading import ReadLimits

PathLike = str | os.PathLike[str]
VALIDATION = "validation-"
_LEVEL_NAME = re.compile(r"(.*)-1?r\d\d\.tfrecords")
_REBUILD = "Write the dataset again."


def resolved(path: PathLike) -> str:
    return str(absolute_path(path)).rstrip("/")


class ArrayFile:
    """A file of arrays of one shape. Its records have one size, so it needs no index."""

    def __init__(self, file: FileInfo) -> None:
        self.path = file.path
        with storage.open_file(file.path) as opened:
            scanner = Scanner(file.path, opened, ReadLimits())
            frames = next((stretch.frames for stretch in scanner), None)
            if frames is None or scanner.compression:
                raise InputError(
                    file.path, "it is compressed." if frames else "it is empty.", _REBUILD
                )
            first, self._size = self._decoded(next(frames.payloads()), 0), int(frames.ends[0])
        self.shape, self.dtype = first.shape, first.dtype
        self.count, rest = divmod(file.size, self._size)
        if rest:
            reason = "it is cut off, or its records differ in size."
            raise InputError(file.path, reason, "Check it with 'recordmill verify'.")
        self._array_bytes, self._wrappings = first.nbytes, wrappings(first.shape, first.nbytes)
        self._read_at = storage.open_at_random(file.path)
        self._whole: NDArray[Any] | None = None

    def _decoded(self, payload: bytes, row: int) -> NDArray[Any]:
        try:
            return Level.decode(payload).pixels
        except (ValueError, DecodeError) as error:
            raise InputError(
                self.path, f"record {row:,} is not a pyramid's: {error}.", "Check the path."
            ) from error

    def _array(self, frame: memoryview, row: int) -> memoryview:
        if len(frame) == self._size:
            crc = mask_crc(crc32c(frame[HEADER.size : -FOOTER.size]))
            for before, after in self._wrappings:
                end = len(before) + self._array_bytes
                if bytes(frame[: len(before)]) == before and bytes(
                    frame[end:]
                ) == after + FOOTER.pack(crc):
                    return frame[len(before) : end]
        payload = checked_payload(bytes(frame), self._size, self.path, row, row * self._size)
        if (array := self._decoded(payload, row)).shape != self.shape:
            raise InputError(
                self.path,
                f"record {row:,} has the shape {array.shape}, not {self.shape}.",
                _REBUILD,
            )
        return array.data.cast("B")

    def _gathered(self, rows: Sequence[int], frames: Any) -> NDArray[Any]:
        arrays = np.empty((len(rows), *self.shape), self.dtype)
        target, size = arrays.reshape(-1).view(np.uint8).data, self._array_bytes
        for place, (row, frame) in enumerate(zip(rows, frames, strict=True)):
            target[place * size : (place + 1) * size] = self._array(frame, row)
        return arrays

    def read(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        if (whole := self._whole) is not None:
            return whole[rows]
        numbers, size = rows.tolist(), self._size
        return self._gathered(
            numbers, (memoryview(self._read_at(size, row * size)) for row in numbers)
        )

    def keep_in_memory(self, most_bytes: float) -> bool:
        """Reads a small enough file in one pass, since seeks cost most on small records."""
        size, step = self._size, max((8 << 20) // self._size, 1)
        if self.count * size > most_bytes:
            self._whole = None
        elif self._whole is None:
            rows = range(self.count)
            pieces = (
                memoryview(self._read_at(len(rows[at : at + step]) * size, at * size))
                for at in rows[::step]
            )
            frames = (
                piece[at : at + size] for piece in pieces for at in range(0, len(piece), size)
            )
            self._whole = self._gathered(rows, frames)
        return self._whole is not None


class Folder:
    """The files of one dataset in a folder that may hold others."""

    def __init__(self, path: PathLike, name: str | None = None) -> None:
        self.path = resolved(path)
        listed = {storage.split(file.path)[1]: file for file in storage.list_files(self.path)}
        self.files = {key: listed[key] for key in sorted(listed) if not key.startswith(".")}
        self._pyramids: dict[str, list[FileInfo]] = defaultdict(list)
        for key, file in self.files.items():
            if found := _LEVEL_NAME.fullmatch(key):
                self._pyramids[found[1]].append(file)
        names = [each for each in self._pyramids if not f"{each}-".startswith(VALIDATION)]
        own = storage.split(self.path)[1]
        self.name = name if name is not None else own if own in names else next(iter(names), "")
        if (name is None and own not in names and len(names) > 1) or (
            name and name not in self._pyramids
        ):
            raise RecordmillError(
                f"{self.path} holds the datasets {some_of(names, 20) or 'none'}. Choose one "
                "with prefix=."
            )

    @property
    def validation_name(self) -> str | None:
        names = [
            each
            for each in self._pyramids
            if f"{each}-".startswith(VALIDATION) and each != self.name
        ]
        return (
            VALIDATION + self.name if VALIDATION + self.name in names else next(iter(names), None)
        )

    def heed_manifest(
        self, label_file: PathLike | None, *, allow_missing_levels: bool = False
    ) -> None:
        """Refuses unless all that a loader would read is as any manifest says."""
        companions = (self.files.get(self.name + end) for end in (MAPS_SUFFIX, WELLS_SUFFIX))
        used = [*self._level_files(), *filter(None, companions)]
        # Labels that the user names need not be the dataset's own.
        labels = self.label_file(None) if label_file is None else None
        paths = {
            *(file.path for file in used),
            *filter(None, [labels, self.label_file(label_file)]),
        }
        used += filter(None, [storage.stat(labels) if labels else None])
        own_files = self.path, [glob.escape(self.name) + "-*"]
        promises = Promises.about(Found(used, named=paths, globs=[own_files], is_a_list=True))
        owners = [promises.owners[file.path] for file in used if file.path in promises.owners]
        paths.update(path for owner in owners for path in owner.files)
        if allow_missing_levels:
            paths = {
                path for path in paths if not _LEVEL_NAME.fullmatch(path) or storage.stat(path)
            }
        # Another tool's pyramid may share the folder with one of ours.
        refuse_broken(
            [each for each in promises.broken(paths) if owners or each != foreign(each.path)]
        )

    def _level_files(self) -> list[FileInfo]:
        return self._pyramids.get(self.name) or [
            file
            for key, file in self.files.items()
            if key.endswith(".tfrecords")
            and not key.endswith((MAPS_SUFFIX, WELLS_SUFFIX))
            and not key.startswith(VALIDATION)
        ]

    def levels(self) -> dict[int, ArrayFile]:
        """Returns the files by their side, which is read from their first record."""
        levels: dict[int, ArrayFile] = {}
        for level in map(ArrayFile, self._level_files()):
            channels, height, side = level.shape
            first = next(iter(levels.values()), level)
            if (twin := levels.setdefault(side, level)) is not level:
                raise InputError(level.path, f"{twin.path} has the same size.", "Move one away.")
            if height != side or side & (side - 1) or level.dtype != np.uint8:
                reason = (
                    f"it holds {level.dtype} of shape {level.shape}, not uint8 squares of a "
                    "power of two."
                )
                raise InputError(level.path, reason, _REBUILD)
            if (level.count, channels) != (first.count, first.shape[0]):
                reason = (
                    f"it has {level.count:,} images of {channels} channels, but {first.path} has "
                )
                raise InputError(
                    level.path, f"{reason}{first.count:,} of {first.shape[0]}.", _REBUILD
                )
        if not levels:
            raise RecordmillError(f"{self.path} has no .tfrecords file. Check the path.")
        return levels

    def companion(self, suffix: str) -> ArrayFile | None:
        file = self.files.get(self.name + suffix)
        return ArrayFile(file) if file else None

    def label_file(self, given: PathLike | None) -> str | None:
        if given is not None:
            places = resolved(given), storage.join(self.path, os.fspath(given))
            return next(filter(storage.stat, places), places[0])
        own = [
            key for key in self.files if re.fullmatch(re.escape(self.name) + r"-4?rxx\.labels", key)
        ]
        others = [f"{each}-" for each in self._pyramids if each != self.name]
        rest = [
            key
            for key in self.files
            if key.endswith(".labels") and not key.startswith((VALIDATION, *others))
        ]
        return next((self.files[key].path for key in own + rest), None)


def first_columns(max_label_size: int | Literal["full"]) -> slice | None:
    if max_label_size != "full" and (isinstance(max_label_size, str) or max_label_size < 0):
        raise ValueError("max_label_size must be 'full' or a number from 0 up")
    if max_label_size == "full":
        return slice(None)
    return slice(max_label_size) if max_label_size else None


def load_labels(
    path: str | None,
    columns: slice | list[int] | None,
    count: int,
    owner: str,
    *,
    exactly: bool = False,
) -> NDArray[Any]:
    """Returns these columns for `count` rows. A local file is mapped, not read."""
    if not columns:
        return np.zeros((count, 0), np.float32)
    if path is None or not storage.stat(path):
        reason = "labels were asked for, but there is no label file."
        raise InputError(path or owner, reason, "Give label_file, or ask for no labels.")
    try:
        labels = (
            np.load(io.BytesIO(storage.read_bytes(path)))
            if storage.is_url(path)
            else np.load(path, "r")
        )
        if not isinstance(labels, np.ndarray) or labels.ndim != 2:
            raise ValueError("expected a 2-D array")
        chosen: NDArray[Any] = labels[:count, columns]
    except NPY_ERRORS as error:
        raise InputError(
            path, f"the labels cannot be read: {error}.", "Check the file and the columns."
        ) from error
    if len(labels) < count or (exactly and len(labels) > count):
        raise InputError(
            path,
            f"it has {len(labels):,} rows, but {owner} has {count:,} images.",
            "Give one row for each.",
        )
    return chosen
