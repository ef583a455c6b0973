"""Where a reader finds a file's bytes, whatever has become of its documented name."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recordmill import storage
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.layout import Destination, block_table_path
from recordmill.dataset.outputs import Output, read_output
from recordmill.dataset.versions import digest_of, no_such_version, version_numbers
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.schemas.manifest import Manifest, OutputFile
from recordmill.storage import FileInfo


class Version(NamedTuple):
    destination: Destination
    number: int


class StoredFile(NamedTuple):
    """A file as it was when a reader was opened. It is small, and can be pickled."""

    named: FileInfo
    """Under its documented name, by which messages call it and its indexes are found."""
    source: str
    """Its shard. For a file that is in no shard store, the documented name."""
    block_table: str
    version: Version | None = None
    listed_file: OutputFile | None = None
    """Both are None unless it is known to be a file of that version."""

    @classmethod
    def plain(cls, file: FileInfo) -> "StoredFile":
        return cls(file, file.path, block_table_path(file.path))

    @classmethod
    def of(cls, file: FileInfo, owner: Output | None, *, check_manifest: bool) -> "StoredFile":
        """Without `check_manifest`, a name that holds another file is read as it is."""
        if not owner or owner.fault or not isinstance(owner.manifest, Manifest):
            return cls.plain(file)
        listed_file = owner.files.get(file.path)
        if listed_file is None:
            return cls.plain(file)
        if not check_manifest and owner.is_linked and mismatch(file.path, file.size, listed_file):
            return cls.plain(file)
        return cls(
            file._replace(size=listed_file.bytes),
            owner.stored_path(file.path),
            owner.stored_path(block_table_path(file.path)),
            Version(owner.destination, owner.manifest.dataset_version),
            listed_file,
        )

    @property
    def is_in_a_store(self) -> bool:
        return self.source != self.named.path

    def locate(self) -> str:
        """Returns where the bytes are now.

        A dataset that lay only under its names is put into a store by its first update.
        """
        if self.is_in_a_store or not self.version or not self.listed_file:
            return self.source
        if storage.stat(self.source) == self.named:
            return self.source
        destination, number = self.version
        source = read_output(destination.folder, destination.name, number).stored_path(self.source)
        problem = self._problem_at(source)
        if problem:
            raise InputError.of(problem)
        return source

    def _problem_at(self, source: str) -> Reject | None:
        if not self.listed_file:
            return None
        present = storage.stat(source)
        reason = mismatch(source, present and present.size, self.listed_file)
        if not reason:
            return None
        if source != self.named.path:
            reason = f"its shard is {source}, and {reason}"
        return Reject(self.named.path, reason, "Restore it, or run the job again.")

    def problem(self) -> Reject | None:
        """Says if it is missing, cut or another file. Raises if its version has been pruned."""
        problem = self._problem_at(self.locate())
        if problem:
            self._refuse_if_pruned()
        return problem

    def _refuse_if_pruned(self) -> None:
        if self.version:
            numbers = version_numbers(self.version.destination)
            if numbers and self.version.number not in numbers:
                raise no_such_version(*self.version) from None

    def explain_absence(self, error: FileNotFoundError) -> Exception:
        """Returns what to raise for a file that has gone since it was opened."""
        if not self.version:
            return error
        try:
            self._refuse_if_pruned()
        except RecordmillError as pruned:
            return pruned
        return InputError(
            self.named.path,
            f"version {self.version.number} had it in {self.source}, which is gone: the dataset "
            "was moved or deleted, or an input was pruned from it.",
            "Open the dataset again.",
        )


def checked_version(version: int | None) -> int | None:
    if version is None:
        return None
    if isinstance(version, bool | str | float) or operator.index(version) < 1:
        raise ValueError("version must be a whole number from 1, as 'recordmill versions' lists")
    return operator.index(version)


def common_version(files: Iterable[StoredFile]) -> int | None:
    """Returns None for other tools' files, and for datasets that are at different versions."""
    numbers = {file.version.number if file.version else None for file in files}
    return numbers.pop() if len(numbers) == 1 else None


def content_digest(files: Iterable[StoredFile]) -> str:
    """What a checkpoint knows its files by. It is the same wherever they lie."""
    return digest_of(
        (file.named.size, file.listed_file and file.listed_file.crc32) for file in files
    )


def way_back(files: Sequence[StoredFile]) -> str:
    """Returns the sentences that tell the owner of a checkpoint how to get these files again."""
    number = common_version(files)
    if number:
        return f"It was saved with version {number} of the dataset. Pass version={number}."
    versions = dict.fromkeys(file.version for file in files if file.version)
    if not versions:
        return "Give the files that it was saved with."
    listed = ", ".join(
        f"version {number} of {destination.path(destination.name)}"
        for destination, number in versions
    )
    return (
        f"It was saved with {listed}. Give each a folder with 'recordmill checkout --to', and "
        "read those."
    )
