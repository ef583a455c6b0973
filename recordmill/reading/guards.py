"""Assertions in TensorFlow's graph that keep a loaded dataset with its version."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import import_tensorflow
from recordmill.reading.stored import StoredFile, content_digest, way_back

_WILDCARD = re.compile(r"[*?\[\\]")


class FileGuard(NamedTuple):
    """A file whose presence, or absence, shows that a version can still be read."""

    pattern: str = ""
    matches: int = 0
    message: str = ""

    @classmethod
    def of(cls, file: StoredFile) -> "FileGuard":
        if not file.version:
            return cls()
        destination, number = file.version
        is_remote = storage.is_url(file.source)
        dataset = f"Version {number} of the dataset in {destination.folder}"
        if file.is_in_a_store:
            # In a bucket the look-up lists a folder, and that of the shards may be large.
            path = destination.version_path(number) if is_remote else file.source
            matches = 1
            message = f"{dataset} was pruned, moved or deleted while in use. Load it again."
        else:
            path, matches = destination.version_path(number + 1), 0
            message = f"{dataset} was updated while in use. Load it again with version={number}."
        if is_remote and _WILDCARD.search(path):
            # TensorFlow has no way to escape them there.
            return cls()
        return cls(_WILDCARD.sub(r"\\\g<0>", path), matches, message)


def assert_readable(pattern: Any, matches: Any, message: Any) -> Any:
    """Takes the fields of a `FileGuard` as tensors."""
    tf = import_tensorflow()
    patterns = tf.reshape(pattern, [1])[: tf.cast(tf.not_equal(pattern, ""), tf.int32)]
    found = tf.size(tf.io.matching_files(patterns), tf.int64)
    return tf.debugging.Assert(tf.equal(found, matches), [message])


class CheckpointGuard:
    """Refuses a checkpoint that was saved with other files, and says which version had them.

    A checkpoint holds the element that an epoch was made from, and makes the epoch from it again
    when it is restored. So that element carries a stamp of the files.
    """

    def __init__(self, files: Sequence[StoredFile], picked: NDArray[Any] | None = None) -> None:
        self._digest = content_digest(files)
        if picked is not None:
            self._digest += f" {zlib.crc32(picked.data)}"
        self._way_back = way_back(files).encode(errors="backslashreplace")

    def stamped(self, seeds: Any) -> Any:
        tf = import_tensorflow()
        stamp = tf.data.Dataset.from_tensors(tf.constant([self._digest.encode(), self._way_back]))
        return tf.data.Dataset.zip(seeds, stamp.repeat())

    def assert_fits(self, stamp: Any) -> Any:
        tf = import_tensorflow()
        message = tf.strings.join(["The checkpoint is of other data. ", stamp[1]])
        return tf.debugging.Assert(tf.equal(stamp[0], self._digest), [message])
