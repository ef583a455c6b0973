"""Publishing: files that belong together take their final names, and their manifest comes last.

A runner may repeat a step, or run two attempts at once, so everything here is safe to redo.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recordmill import storage
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.staging import StagedFile
from recordmill.formats.files import map_inputs
from recordmill.formats.tfrecord.framing import Bytes

Content = StagedFile | Bytes | None


@dataclass(frozen=True)
class FileGroup:
    """Files that are published together: an export, or one index."""

    staging: str
    """A folder on their own disk, since a rename cannot cross to another."""
    changes: Sequence[Mapping[str, Content]]
    """What belongs at each path, if anything. Each mapping is done before the next begins."""
    manifest: tuple[str, bytes]
    """The manifest that vouches for them."""
    warning: tuple[str, bytes] | None = None
    """The file that makes readers refuse them meanwhile."""


def _staged(path: str, content: Content, staging: str) -> Content | str:
    if content is None or isinstance(content, StagedFile) or storage.is_url(path):
        return content
    staged = storage.join(staging, uuid.uuid4().hex)
    storage.write_bytes(staged, content, durable=True)
    return staged


def _put(path: str, content: Content | str) -> None:
    if content is None:
        storage.remove(path)
    elif isinstance(content, str):
        storage.move(content, path)
    elif isinstance(content, StagedFile):
        try:
            storage.move(content.path, path)
        except FileNotFoundError:
            # Another attempt may have moved it.
            moved = storage.stat(path)
            if mismatch(path, moved and moved.size, content.file):
                raise
    else:
        storage.write_bytes(path, content)


def publish(group: FileGroup) -> None:
    waves = [dict(filter(None, [group.warning])), *group.changes, dict([group.manifest])]
    # Written ahead, so that publishing needs no more space and a full disk cannot stop it halfway.
    ready = [{path: _staged(path, wave[path], group.staging) for path in wave} for wave in waves]
    for wave in ready:
        map_inputs(lambda change: _put(*change), wave.items(), is_remote=len(wave) > 2)
        # Without a warning the order does not matter: a manifest that fits no file proves nothing.
        written = (path for path in wave if group.warning and wave[path] is not None)
        for folder in {storage.split(path)[0] for path in written}:
            storage.sync(folder)
