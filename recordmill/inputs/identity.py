"""Knowing inputs by their content and their relative names, and not by place or time."""

import functools
import glob
import hashlib
import os
from collections.abc import Iterable, Sequence

from recordmill.dataset.parent import Parent
from recordmill.formats.digests import MOST_DIGESTED_BYTES, listing_digest, listing_key
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import KnownDigests, cache_entry
from recordmill.schemas.config import JobConfig, is_url
from recordmill.storage import FileInfo

_SUM_MODULUS = 1 << 256


def content_of(each: Input, digests: KnownDigests) -> str:
    """Returns `Input.content`, or nothing unless all of its files' digests are known."""
    if not each.files:
        return ""
    digest = hashlib.blake2b(digest_size=12)
    for file in each.files:
        own = digests.get(file)
        if own is None:
            return ""
        digest.update(own)
    return f"{each.size}:{digest.hexdigest()}"


def size_of(content: str) -> int:
    return int(content.partition(":")[0])


def surely_differ(one: str, other: str) -> bool:
    """Two contents may differ for the same bytes where a file was too large to be read."""
    if not one or not other or one == other:
        return False
    return size_of(one) != size_of(other) or size_of(one) <= MOST_DIGESTED_BYTES


def identify(inputs: list[Input], parent: Parent, digests: KnownDigests) -> None:
    """Gives its content to each input that the last version may have had, under any name.

    A file is read only if its listing is new, and its input has the size of an earlier one. The
    others are certainly new or changed, and are left to the workers that convert them.
    """

    def enter_known() -> list[int]:
        unknown = []
        for at, each in enumerate(inputs):
            if each.files and not each.content:
                content = content_of(each, digests)
                if content:
                    inputs[at] = each._replace(content=content)
                else:
                    unknown.append(at)
        return unknown

    if digests.is_empty and not parent.catalogue:
        return
    unknown = enter_known()
    if unknown and parent.catalogue:
        sizes = {size_of(row.content) for row in parent.catalogue.rows() if row.content}
        candidates = (inputs[at] for at in unknown if inputs[at].size in sizes)
        digests.read(file for each in candidates for file in each.files)
        enter_known()


def digest_in_any_order(facts: Iterable[bytes]) -> str:
    """So that nothing has to be held and sorted."""
    total = sum(int.from_bytes(hashlib.sha256(fact).digest()) for fact in facts)
    return f"{total % _SUM_MODULUS:064x}"


def digest_of_names(inputs: Iterable[Input]) -> str:
    """An input that is named by its whole path is known by its files alone."""
    names = (each.name for each in inputs)
    return digest_in_any_order(
        os.fsencode(name) for name in names if not (os.path.isabs(name) or is_url(name))
    )


class _RelativeNames:
    """Names a file by the setting through which it was found, and by its path from there."""

    def __init__(self, config: JobConfig) -> None:
        self._given: dict[str, str] = {}
        self._beside: dict[str, str] = {}
        self._of_folder = functools.lru_cache(maxsize=4096)(self._name_folder)
        for number, (field, path) in enumerate(config.input_paths()):
            path = path.rstrip("/")
            self._given[path] = self._given.get(path, "") + f"{field} {number} "
            # A table names files from its own folder, and a glob starts above its first wildcard.
            folder = path.rpartition("/")[0]
            while glob.has_magic(folder) and not os.path.isdir(folder):
                folder = folder.rpartition("/")[0]
            self._beside.setdefault(folder, f"beside {field} {number} ")

    def of(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        if path in self._given:
            return self._given[path] + name
        return f"{self._of_folder(folder)}/{name}"

    def _name_folder(self, folder: str) -> str:
        for roots in self._given, self._beside:
            root = folder
            while root not in roots and "/" in root:
                root = root.rpartition("/")[0]
            if root in roots:
                return roots[root] + folder.removeprefix(root)
        return folder


def digest_of_files(
    files: Sequence[FileInfo],
    config: JobConfig,
    digests: KnownDigests,
    entries: bytearray | None = None,
) -> str:
    """Of their relative names and their bytes. Reads nothing: a listing stands in for the unread.

    Adds what is known of them to `entries`, for the cache.
    """
    names = _RelativeNames(config)

    def fact(file: FileInfo) -> bytes:
        key = listing_key(file)
        digest = digests.look_up(key) if file.size <= MOST_DIGESTED_BYTES else None
        if digest and entries is not None:
            entries.extend(cache_entry(key, digest))
        return os.fsencode(names.of(file.path)) + (digest or listing_digest(file))

    return digest_in_any_order(map(fact, files))
