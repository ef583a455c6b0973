"""Many TFRecord files as one sequence."""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, SupportsIndex

from recordmill import storage
from recordmill.errors import RecordmillError, Reject
from recordmill.formats.tfrecord.index_files import stat_by_listing
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.reading.access import Access, Fetch, access_file
from recordmill.reading.choosing import Decoding, choose_files
from recordmill.reading.listed_files import REBUILD, refuse_broken
from recordmill.reading.stored import StoredFile, common_version, content_digest
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.manifest import OutputFile
from recordmill.schemas.reading import ReadLimits

_DEFAULTS = ReadLimits()


def _refuse_other_counts(files: Sequence[Access], listed_file: Mapping[str, OutputFile]) -> None:
    problems = []
    for file in files:
        path = file.data.path
        if path in listed_file and listed_file[path].records != len(file):
            expected = listed_file[path].records
            reason = f"it has {len(file):,} records, but the manifest says {expected:,}."
            problems.append(Reject(path, reason, REBUILD))
    refuse_broken(problems)


def _name_in_a_checkpoint(file: StoredFile) -> str:
    """A dataset's files are known by their content, so its folder may move."""
    return file.listed_file.name if file.listed_file else file.named.path


class RecordReader:
    """Reads the records of TFRecord files by number, checking both checksums of each.

        reader = RecordReader("coords@25.gz", decode="schema")
        x, y, z = reader[-1]["center"]

    `paths` are files, folders, globs or NAME@N patterns, local or remote, plain or gzip. A file
    without a valid index is scanned once, here. `decode` is None for the payload's bytes, "schema"
    for the arrays of the job that wrote the dataset, "generic" for an array per feature, or a
    function of the payload. `split` and `folds` take the files that `load` would. `index_dir` is
    where `recordmill index --output_dir` wrote.

    It stays with the dataset's current version, or with `version`, through any update. Where a
    manifest describes the files, a missing, cut or foreign one is an error, unless
    `check_manifest` is off.

    A reader holds 8 bytes per record. It can be pickled, shared by threads and inherited by forks.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        decode: Decoding = None,
        version: int | None = None,
        split: str | None = None,
        folds: Iterable[int] | int | None = None,
        index_dir: PathLike | None = None,
        check_manifest: bool = True,
        max_open_files: int = 64,
        max_record_mb: int = _DEFAULTS.max_record_mb,
        max_expansion: int = _DEFAULTS.max_expansion,
    ) -> None:
        self._open: dict[int, Fetch] = {}
        if max_open_files < 1:
            raise ValueError("max_open_files must be at least 1")
        self._stored, listed_files, self._decode, _ = choose_files(
            paths, split, folds, version, decode, check_manifest
        )
        self._limits = ReadLimits(max_record_mb=max_record_mb, max_expansion=max_expansion)
        access = functools.partial(
            access_file,
            limits=self._limits,
            index_dir=(index_dir and str(absolute_path(index_dir))) or None,
            stat=stat_by_listing(),
        )
        is_remote = storage.is_url(self._stored[0].source)
        with ThreadPoolExecutor(
            min(storage.PARALLEL_REQUESTS, max_open_files) if is_remote else 1
        ) as pool:
            self._files = list(pool.map(access, self._stored))
        if check_manifest:
            _refuse_other_counts(self._files, listed_files.files)
        self._firsts = [0, *itertools.accumulate(map(len, self._files))]
        self._count = self._firsts[-1]
        self._max_open_files = max_open_files

    @property
    def paths(self) -> list[str]:
        """The files' documented names, in the order in which their records are numbered."""
        return [file.data.path for file in self._files]

    @property
    def version(self) -> int | None:
        """None for other tools' files, and for several datasets that are at different versions."""
        return common_version(self._stored)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return self.read(range(*index.indices(self._count)))
        number = operator.index(index)
        if not 0 <= number < self._count:
            number = self._from_the_end(number)
        file = bisect.bisect(self._firsts, number) - 1
        try:
            payload = (self._open.get(file) or self._open_file(file))(number - self._firsts[file])
        except FileNotFoundError as error:
            raise self._stored[file].explain_absence(error) from None
        return payload if self._decode is None else self._decode(payload)

    def read(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Returns these records in the order asked. They are fetched in the order of the files."""
        numbers = [n if n >= 0 else self._from_the_end(n) for n in map(operator.index, indices)]
        records: list[Any] = [None] * len(numbers)
        for place in sorted(range(len(numbers)), key=numbers.__getitem__):
            records[place] = self[numbers[place]]
        return records

    # The names by which PyTorch, ArrayRecord and Grain ask for a batch.
    __getitems__ = _getitems = read

    def __iter__(self) -> Iterator[Any]:
        return self.payloads() if self._decode is None else map(self._decode, self.payloads())

    def payloads(self) -> Iterator[bytes]:
        """Yields every record as it is stored, whatever `decode` is."""
        for stored, access in zip(self._stored, self._files, strict=True):
            yield from self._payloads(stored, len(access))

    def _payloads(self, stored: StoredFile, expected: int) -> Iterator[bytes]:
        path = stored.named.path
        try:
            with storage.open_file(stored.locate()) as file:
                scanner = Scanner(path, file, self._limits)
                for _, frames in scanner:
                    yield from frames.payloads()
        except FileNotFoundError as error:
            raise stored.explain_absence(error) from None
        if scanner.records != expected:
            raise RecordmillError(
                f"{path} has {scanner.records:,} records, but {expected:,} were expected. "
                "It has changed: index it again, and make a new reader."
            )

    def _from_the_end(self, number: int) -> int:
        if not -self._count <= number < 0:
            raise IndexError(f"record {number} is out of range: there are {self._count:,}")
        return number + self._count

    def _open_file(self, file: int) -> Fetch:
        # A file closes when its last user lets go of it, so dropping one that is in use is safe.
        for oldest in list(self._open)[: max(len(self._open) + 1 - self._max_open_files, 0)]:
            self._open.pop(oldest, None)
        fetch = self._open[file] = self._files[file].open(self._stored[file].locate())
        return fetch

    def close(self) -> None:
        """Closes the files. A later read opens them again."""
        self._open.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def __repr__(self) -> str:
        # Grain compares this when it restores a checkpoint, and shows both if they differ.
        names = list(map(_name_in_a_checkpoint, self._stored))
        facts = f"records={self._count}"
        versions = dict.fromkeys(file.version for file in self._stored if file.version)
        if versions:
            numbers = self.version or [each.number for each in versions]
            facts += f", version={numbers}, content={content_digest(self._stored)!r}"
        return f"RecordReader({names!r}, {facts})"
