"""A dataset's files, by whichever tool: finding its levels and labels, and reading them."""

import copy
import glob
import io
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.outputs import Output, outputs_around
from recordmill.errors import InputError, RecordmillError, some_of
from recordmill.formats.files import NPY_ERRORS
from recordmill.formats.tfrecord.arrays import wrappings
from recordmill.formats.tfrecord.framing import FOOTER, HEADER, crc32c, extend_crc32c, mask_crc
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.reading.access import checked_payload
from recordmill.reading.listed_files import ListedFiles, foreign, heed_manifest, refuse_broken
from recordmill.reading.opening import at_version, despite_a_commit, has_no_versions
from recordmill.reading.paths import Found
from recordmill.reading.stored import StoredFile, checked_version
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.facies import MAPS_SUFFIX, WELLS_SUFFIX
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.pyramids import LEVEL_ENDING, Level
from recordmill.schemas.reading import ReadLimits
from recordmill.storage import FileInfo

VALIDATION = "validation-"
# TensorFlow takes an array's memory as it is if that starts at a multiple of this.
_ALIGNMENT = 64
_LEAST_IN_PLACE_BYTES = 1 << 16
_REBUILD = "Write the dataset again."


def resolved(path: PathLike) -> str:
    return str(absolute_path(path)).rstrip("/")


class ArrayFile:
    """A file of arrays of one shape. Its records have one size, so it needs no index."""

    def __init__(self, stored: StoredFile) -> None:
        self.stored, self.path = stored, stored.named.path
        self._whole: NDArray[Any] | None = None
        try:
            self._open(stored.named, stored.locate())
        except FileNotFoundError as error:
            raise stored.explain_absence(error) from None

    def _open(self, file: FileInfo, source: str) -> None:
        with storage.open_file(source) as opened:
            scanner = Scanner(file.path, opened, ReadLimits())
            frames = next((batch.frames for batch in scanner), None)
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
        self._read_at = storage.open_at_random(source)
        self._descriptor = -1 if storage.is_url(source) else os.open(source, os.O_RDONLY)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process must open it for itself."""
        return type(self), (self.stored,)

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
        array = self._decoded(payload, row)
        if array.shape != self.shape:
            raise InputError(
                self.path,
                f"record {row:,} has the shape {array.shape}, not {self.shape}.",
                _REBUILD,
            )
        return array.data.cast("B")

    def _filled(self, rows: Sequence[int], fill: Callable[[memoryview, int], None]) -> NDArray[Any]:
        size = self._array_bytes
        spare = np.empty(len(rows) * size + _ALIGNMENT, np.uint8)
        target = spare[-spare.ctypes.data % _ALIGNMENT :][: len(rows) * size].data
        try:
            for place, row in enumerate(rows):
                fill(target[place * size : (place + 1) * size], row)
        except FileNotFoundError as error:
            # In a bucket, an open file does not outlive its removal.
            raise self.stored.explain_absence(error) from None
        return np.frombuffer(target, self.dtype).reshape(len(rows), *self.shape)

    def _copy(self, target: memoryview, row: int) -> None:
        target[:] = self._array(memoryview(self._read_at(self._size, row * self._size)), row)

    def _read_in_place(self, target: memoryview, row: int) -> None:
        """Fresh memory for each frame would cost more than reading it."""
        for before, after in self._wrappings:
            head, tail = bytearray(len(before)), bytearray(len(after) + FOOTER.size)
            size = os.preadv(self._descriptor, [head, target, tail], row * self._size)
            crc = extend_crc32c(extend_crc32c(crc32c(before[HEADER.size :]), target), after)
            if size == self._size and head + tail == before + after + FOOTER.pack(mask_crc(crc)):
                return
        self._copy(target, row)

    def read(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        whole = self._whole
        if whole is not None:
            return whole[rows]
        is_direct = self._descriptor >= 0 and self._size >= _LEAST_IN_PLACE_BYTES
        return self._filled(rows.tolist(), self._read_in_place if is_direct else self._copy)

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

            def copy_next(target: memoryview, row: int) -> None:
                target[:] = self._array(next(frames, memoryview(b"")), row)

            self._whole = self._filled(rows, copy_next)
        return self._whole is not None


class Folder:
    """The files of one dataset in a folder that may hold others, as one version has them."""

    def __init__(
        self,
        path: PathLike,
        name: str | None = None,
        *,
        version: int | None = None,
        check_manifest: bool = False,
    ) -> None:
        self.path, self._check_manifest = resolved(path), check_manifest
        self._listed = {file.path: file for file in storage.list_files(self.path)}
        self._outputs = outputs_around([self.path], lambda _: False)
        self._gather(self._outputs)
        self._choose(name)
        if version:
            self._go_to(version)
        owners = {path: output for output in self._outputs for path in output.files}
        self._stored = {
            file.path: StoredFile.of(file, owners.get(file.path), check_manifest=check_manifest)
            for file in self.files.values()
        }

    @classmethod
    def open(
        cls,
        path: PathLike,
        name: str | None,
        label_file: PathLike | None,
        *,
        version: int | None,
        check_manifest: bool,
        allow_missing_levels: bool = False,
    ) -> "Folder":
        """With `check_manifest`, refuses unless all that a loader would read is as listed."""
        number = checked_version(version)

        def attempt() -> Folder:
            folder = cls(path, name, version=number, check_manifest=check_manifest)
            folder._heed_manifest(label_file, allow_missing_levels, with_names=True)
            return folder

        return despite_a_commit(attempt)

    def _gather(self, current: Sequence[Output]) -> None:
        """Takes a version's files from its manifest, if the documented names do not hold them."""
        listed = dict(self._listed)
        for now, output in zip(current, self._outputs, strict=True):
            if output.is_linked or output.fault:
                continue
            for path in now.paths:
                listed.pop(path, None)
            for path, listed_file in output.files.items():
                if storage.split(path)[0] == self.path:
                    listed[path] = FileInfo(path, listed_file.bytes, 0)
        by_name = {storage.split(path)[1]: listed[path] for path in sorted(listed)}
        self.files = {key: file for key, file in by_name.items() if not key.startswith(".")}
        self._pyramids: dict[str, list[FileInfo]] = defaultdict(list)
        for key, file in self.files.items():
            found = LEVEL_ENDING.search(key)
            if found:
                self._pyramids[key[: found.start()]].append(file)

    def _go_to(self, version: int) -> None:
        levels = {file.path for file in self._level_files()}
        current = list(self._outputs)
        for place, output in enumerate(current):
            if isinstance(output.manifest, Manifest) and not levels.isdisjoint(output.paths):
                self._outputs[place] = at_version(output, version)
                self._gather(current)
                return
        raise has_no_versions(self.path)

    def _choose(self, name: str | None) -> None:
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
        spare = (
            each
            for each in names
            if each[len(VALIDATION) :] not in self._pyramids.keys() - {self.name}
        )
        return VALIDATION + self.name if VALIDATION + self.name in names else next(spare, None)

    def validation_set(self, name: str) -> "Folder":
        """Returns it as it was when this was opened, whatever the names hold by now."""
        folder = copy.copy(self)
        folder.name = name
        folder._heed_manifest(None, allow_missing_levels=True, with_names=False)
        return folder

    def stored(self, path: str | None) -> StoredFile | None:
        """Returns None unless it is one of this folder's files."""
        return self._stored.get(path or "")

    def source(self, path: str | None) -> str | None:
        """Returns where the bytes of a file are, which may be one of the user's elsewhere."""
        stored = self.stored(path)
        return stored.locate() if stored else path

    def _heed_manifest(
        self, label_file: PathLike | None, allow_missing_levels: bool, *, with_names: bool
    ) -> None:
        if not self._check_manifest:
            return
        companions = (self.files.get(self.name + end) for end in (MAPS_SUFFIX, WELLS_SUFFIX))
        used = [*self._level_files(), *filter(None, companions)]
        # Labels that the user names need not be the dataset's own.
        labels = self.label_file(None) if label_file is None else None
        paths = {
            *(file.path for file in used),
            *filter(None, [labels, self.label_file(label_file)]),
        }
        if labels:
            used.append(self._stored[labels].named)
        own_files = self.path, [glob.escape(self.name) + "-*"]
        found = Found(used, named=paths, globs=[own_files], is_a_list=True)
        listed_files = ListedFiles.of(found, self._outputs)
        owners = [
            listed_files.owners[file.path] for file in used if file.path in listed_files.owners
        ]
        paths.update(path for owner in owners for path in owner.files)
        if allow_missing_levels:
            paths = {
                path for path in paths if not LEVEL_ENDING.search(path) or path in self._stored
            }
        # Another tool's pyramid may share the folder with one of ours.
        problems = [each for each in listed_files.faults if owners or each != foreign(each.path)]
        problems += listed_files.broken_names(paths if with_names else paths - self._stored.keys())
        refuse_broken(problems)

        listed_file = sorted(paths & listed_files.files.keys())
        if any(path not in self._stored and self._holds(path) for path in listed_file):
            raise RecordmillError(f"{self.path} changed while it was being opened. Open it again.")
        stored = [self._stored[path] for path in listed_file if path in self._stored]
        refuse_broken(list(filter(None, (each.problem() for each in stored))))
        given = self.label_file(label_file)
        if given and not self._holds(given):
            heed_manifest(given)

    def _holds(self, path: str) -> bool:
        return storage.split(path)[0] == self.path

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
        for file in self._level_files():
            level = ArrayFile(self._stored[file.path])
            channels, height, side = level.shape
            first = next(iter(levels.values()), level)
            twin = levels.setdefault(side, level)
            if twin is not level:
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
        return ArrayFile(self._stored[file.path]) if file else None

    def label_file(self, given: PathLike | None) -> str | None:
        if given is not None:
            places = resolved(given), storage.join(self.path, os.fspath(given))
            present = (path for path in places if path in self._stored or storage.stat(path))
            return next(present, places[0])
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
        chosen: NDArray[Any] = labels[:, columns]
    except NPY_ERRORS as error:
        raise InputError(
            path, f"the labels cannot be read: {error}.", "Check the file and the columns."
        ) from error
    if len(labels) != count:
        raise InputError(
            path,
            f"it has {len(labels):,} rows, but {owner} has {count:,} images.",
            "Give one row for each.",
        )
    return chosen
