"""Many TFRecord files as one sequence."""

import bisect
import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import RecordmillError, Reject
from recordmill.formats.tfrecord.index_files import stat_by_listing
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.reading.access import Access, Fetch, access_file
from recordmill.reading.cache import CachedAccess, ShardCache
from recordmill.reading.choice.features import feature_names
from recordmill.reading.choice.table import Table
from recordmill.reading.choice.where import Where, picked_numbers
from recordmill.reading.choosing import EITHER, Decoding, choose_files
from recordmill.reading.contents import Contents
from recordmill.reading.decoders import decode_all
from recordmill.reading.listed_files import REBUILD, refuse_broken
from recordmill.reading.stored import StoredFile, common_version, content_digest
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.manifest import OutputFile
from recordmill.schemas.reading import ReadLimits

_DEFAULTS = ReadLimits()
_RECORDS_AT_ONCE = 16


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


class Source(NamedTuple):
    """A reader's records, as a sampler sees them."""

    identity: str
    files: Sequence[StoredFile]
    numbers: Sequence[range]
    """Of each file's records."""
    contents: Contents | None = None
    picked: NDArray[Any] | None = None
    cache: ShardCache | None = None
    names_its_splits: bool = True


class RecordReader:
    """Reads the records of TFRecord files by number, checking both checksums of each.

        reader = RecordReader("coords@25.gz", decode="schema")
        x, y, z = reader[-1]["center"]

    `paths` are files, folders, globs or NAME@N patterns, local or remote, plain or gzip. A file
    without a valid index is scanned once, here. `decode` is None for the payload's bytes, "schema"
    for the arrays of the job that wrote the dataset, "generic" for an array per feature, or a
    function of the payload. `split` and `folds` take the files that `load` would. `index_dir` is
    where `recordmill index --output_dir` wrote.

    `where` picks records by the version's table: by name, split, fold, group, class or a column of
    the samples table. It maps columns to a value or a list of them, or is a function of the row.
    `features` are the only ones to decode, and `transform` is applied to each decoded record.
    Either of those two decodes the records although `decode` is None.

    With `cache_dir`, each file is copied there when it is first needed, once for all processes
    that name that folder. The copies take up to `cache_gb`.

    It stays with the dataset's current version, or with `version`, through any update. Where a
    manifest describes the files, a missing, cut or foreign one is an error, and so is a gap among
    another tool's numbered shards, unless `check_manifest` is off.

    A reader holds 8 bytes per record, and 4 for each that `where` picks. It can be pickled, shared
    by threads and inherited by forks.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        decode: Decoding = None,
        version: int | None = None,
        split: str | None = None,
        folds: Iterable[int] | int | None = None,
        where: Where | None = None,
        features: Iterable[str] | str | None = None,
        transform: Callable[[Any], Any] | None = None,
        cache_dir: PathLike | None = None,
        cache_gb: float = 50,
        index_dir: PathLike | None = None,
        check_manifest: bool = True,
        max_open_files: int = 64,
        max_record_mb: int = _DEFAULTS.max_record_mb,
        max_expansion: int = _DEFAULTS.max_expansion,
    ) -> None:
        self._open: dict[int, Fetch] = {}
        if max_open_files < 1:
            raise ValueError("max_open_files must be at least 1")
        if not cache_gb > 0:
            raise ValueError("cache_gb must be positive")
        names = feature_names(features)
        if decode is None and (names or transform):
            decode = EITHER
        chosen = choose_files(paths, split, folds, version, decode, check_manifest, names)
        self._stored, self._decode, self._transform = chosen.files, chosen.decode, transform
        self._picked = picked_numbers(where, Table(chosen.contents)) if where else None
        self._contents = chosen.contents
        self._names_its_splits = split is not None or folds is not None
        self._limits = ReadLimits(max_record_mb=max_record_mb, max_expansion=max_expansion)
        self._cache = None
        if cache_dir:
            self._cache = ShardCache.within(str(absolute_path(cache_dir)), int(cache_gb * 1e9))
        indexes = str(absolute_path(index_dir)) if index_dir else None
        direct = functools.partial(
            access_file, limits=self._limits, index_dir=indexes, stat=stat_by_listing()
        )

        def access(file: StoredFile) -> Access:
            if not self._cache:
                return direct(file)
            is_counted = check_manifest and file.listed_file
            known = None if is_counted else direct(file)
            return CachedAccess(file, self._cache, self._limits, indexes, known)

        is_remote = storage.is_url(self._stored[0].source)
        with ThreadPoolExecutor(
            min(storage.PARALLEL_REQUESTS, max_open_files) if is_remote else 1
        ) as pool:
            self._files = list(pool.map(access, self._stored))
        if check_manifest:
            _refuse_other_counts(self._files, chosen.listed_files.files)
        self._firsts = [0, *itertools.accumulate(map(len, self._files))]
        self._starts = np.array(self._firsts)
        self._count = self._firsts[-1] if self._picked is None else len(self._picked)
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
        if self._picked is not None:
            number = int(self._picked[number])
        file = bisect.bisect(self._firsts, number) - 1
        try:
            payload = (self._open.get(file) or self._open_file(file))(number - self._firsts[file])
        except FileNotFoundError as error:
            raise self._stored[file].explain_absence(error) from None
        record = payload if self._decode is None else self._decode(payload)
        return record if self._transform is None else self._transform(record)

    def _fetch(self, numbers: NDArray[np.int64]) -> list[bytes]:
        """Takes the reader's own numbers, and goes through the files in order."""
        if self._picked is not None:
            numbers = self._picked[numbers].astype(np.int64)
        order = numbers.argsort()
        files = self._starts.searchsorted(numbers[order], "right") - 1
        records, payloads = numbers[order] - self._starts[files], [b""] * len(numbers)
        try:
            for place, file, record in zip(
                order.tolist(), files.tolist(), records.tolist(), strict=True
            ):
                payloads[place] = (self._open.get(file) or self._open_file(file))(record)
        except FileNotFoundError as error:
            raise self._stored[file].explain_absence(error) from None
        return payloads

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> Sequence[Any]:
        """As `read`, for PyTorch. `collate` can take the batch without making each record."""
        asked = list(map(operator.index, indices))
        if asked and not 0 <= min(asked) <= max(asked) < self._count:
            asked = [
                each if 0 <= each < self._count else self._from_the_end(each) for each in asked
            ]
        payloads = self._fetch(np.array(asked, np.int64))
        records = payloads if self._decode is None else decode_all(self._decode, payloads)
        return records if self._transform is None else list(map(self._transform, records))

    def read(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Returns these records in the order asked. They are fetched in the order of the files."""
        return list(iter(self.__getitems__(indices)))

    # The name by which ArrayRecord and Grain ask for a batch.
    _getitems = read

    def __iter__(self) -> Iterator[Any]:
        records = self.payloads() if self._decode is None else map(self._decode, self.payloads())
        return records if self._transform is None else map(self._transform, records)

    def payloads(self) -> Iterator[bytes]:
        """Yields each record as it is stored, whatever `decode` is."""
        for file, (stored, access) in enumerate(zip(self._stored, self._files, strict=True)):
            if self._picked is None and not self._cache:
                yield from self._payloads(stored, len(access))
                continue
            own = self._numbers_in(file)
            for start in range(own.start, own.stop, _RECORDS_AT_ONCE):
                yield from self._fetch(np.arange(start, min(start + _RECORDS_AT_ONCE, own.stop)))

    def _numbers_in(self, file: int) -> range:
        """Returns the reader's own numbers of a file's records."""
        edges = self._firsts[file : file + 2]
        return range(*(edges if self._picked is None else self._picked.searchsorted(edges)))

    def source(self) -> Source:
        """Returns what a `Sampler` needs to know."""
        numbers = list(map(self._numbers_in, range(len(self._stored))))
        return Source(
            repr(self),
            self._stored,
            numbers,
            self._contents,
            self._picked,
            self._cache,
            self._names_its_splits,
        )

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
        # A copy that has left the cache takes its space for as long as it is open.
        for other in list(self._open):
            access = self._files[other]
            if isinstance(access, CachedAccess) and access.has_lost_its_copy():
                self._open.pop(other, None)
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
        if self._picked is not None:
            facts += f", where={hashlib.blake2b(self._picked.data, digest_size=8).hexdigest()!r}"
        return f"RecordReader({names!r}, {facts})"
