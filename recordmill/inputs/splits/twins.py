"""Finding inputs with identical content, while reading as little of them as will tell."""

import functools
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from recordmill import storage
from recordmill.batches import spaced
from recordmill.formats.digests import MOST_DIGESTED_BYTES, bytes_alone, read_digest
from recordmill.formats.files import data_files_below, is_folder, map_inputs
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import KnownDigests
from recordmill.storage import FileInfo

Content = Sequence[FileInfo] | str
"""The files or folders whose bytes are an input's content, or that content itself."""
_Look = Callable[[Sequence[FileInfo]], bytes]

_SAMPLE_BYTES = 1024
_MOST_SAMPLED_FILES = 3
# Where the samples of each round lie, as shares of the size. Headers and margins are often alike.
_FIRST_PLACES = (0.5, 1.0)
_FURTHER_PLACES = (0.0, 0.19, 0.37, 0.61, 0.83)


def own_files(each: Input) -> Content:
    """Returns the file or folder that an input is named for, such as an image without its mask.

    An input that is named otherwise, as a table's row may be, is all of its files.
    """
    if len(each.files) == 1 or not each.path.endswith(each.name.replace("\\", "/")):
        return each.files
    inside = storage.join(each.path, "")
    own = [file for file in each.files if file.path == each.path or file.path.startswith(inside)]
    return own or each.files


def _in_order(files: Iterable[FileInfo]) -> list[FileInfo]:
    """By size first, since a copy's files may have other names. A pipe has no size, nor an end."""
    return sorted((file for file in files if file.size), key=lambda file: (file.size, file.path))


def _files_within(content: Sequence[FileInfo]) -> Iterator[FileInfo]:
    for file in content:
        if is_folder(file.path):
            yield from data_files_below(file.path)
        else:
            yield file


def _look_at(content: Sequence[FileInfo], look: _Look) -> bytes:
    """Tries them as files first, since asking an object store what they are costs a request."""
    try:
        return look(_in_order(content))
    except (IsADirectoryError, FileNotFoundError):
        return look(_in_order(_files_within(content)))


def _sampled(files: Sequence[FileInfo], places: Sequence[float]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for file in spaced(files, _MOST_SAMPLED_FILES):
        read_at = storage.open_at_random(file.path)
        size = min(_SAMPLE_BYTES, file.size)
        for offset in sorted({int(place * (file.size - size)) for place in places}):
            digest.update(read_at(size, offset))
    return digest.digest()


def _real_paths(content: Sequence[FileInfo]) -> tuple[str, ...]:
    paths = (file.path for file in content)
    return tuple(path if storage.is_url(path) else os.path.realpath(path) for path in paths)


def _ties(numbers: Sequence[int], keys: Sequence[Hashable]) -> list[list[int]]:
    """Returns the sets of numbers that share a key. None is no key."""
    counts = Counter(keys)
    tied = defaultdict(list)
    for number, key in zip(numbers, keys, strict=True):
        if key is not None and counts[key] > 1:
            tied[key].append(number)
    return list(tied.values())


def _still_tied(
    ties: Sequence[Sequence[int]],
    files_of: Callable[[int], Sequence[FileInfo]],
    look: _Look,
) -> list[list[int]]:
    def key_of(member: tuple[int, int]) -> tuple[int, bytes] | None:
        tie, number = member
        try:
            return tie, _look_at(files_of(number), look)
        except (OSError, storage.AccessDenied):
            # Its conversion will meet the same error, and make it a reject.
            return None

    members = [(tie, number) for tie, numbers in enumerate(ties) for number in numbers]
    is_remote = any(storage.is_url(files_of(numbers[0])[0].path) for numbers in ties)
    keys = map_inputs(key_of, members, is_remote=is_remote)
    return _ties([number for _, number in members], keys)


def _key_of_bytes(files: Sequence[FileInfo], digests: KnownDigests) -> bytes | None:
    """Returns None if one of them cannot be read."""
    keys = []
    for file in (file for file in files if file.size):
        digest = read_digest(file) if file.size > MOST_DIGESTED_BYTES else digests.get(file)
        if digest is None:
            return None
        keys.append(bytes_alone(digest))
    return b"".join(sorted(keys))


def find_twins(
    inputs: Sequence[Input], content_of: Callable[[Input], Content], digests: KnownDigests
) -> list[list[int]]:
    """Returns the sets of inputs with identical content, by their places in `inputs`.

    Sizes are compared first. Those that tie with an earlier run's input are compared by digest.
    Of the others a few bytes are read, and only what still ties is read whole. An input without
    content has no twin.
    """

    def text_or_size(each: Input) -> str | int | None:
        content = content_of(each)
        if isinstance(content, str):
            return content or None
        return sum(file.size for file in content) or None

    def files_of(number: int) -> Sequence[FileInfo]:
        content = content_of(inputs[number])
        return () if isinstance(content, str) else content

    def is_one_file(numbers: Sequence[int]) -> bool:
        return len({_real_paths(files_of(number)) for number in numbers}) == 1

    keys = [text_or_size(each) for each in inputs]
    twins, ties = list[list[int]](), list[list[int]]()
    for numbers in _ties(range(len(inputs)), keys):
        (twins if isinstance(keys[numbers[0]], str) else ties).append(numbers)
    if ties and all(files_of(number) == files_of(0) for number in range(len(inputs))):
        # Rows that all name one file are its parts, and not copies of each other.
        return []

    def has_digests(number: int) -> bool:
        files = files_of(number)
        return all(file.size <= MOST_DIGESTED_BYTES and digests.get(file) for file in files)

    by_digest, unread = list[list[int]](), list[list[int]]()
    for numbers in ties:
        is_known = not digests.is_empty and any(map(has_digests, numbers))
        (by_digest if is_known else unread).append(numbers)
    for places in _FIRST_PLACES, _FURTHER_PLACES:
        unread = _still_tied(unread, files_of, functools.partial(_sampled, places=places))
    for numbers in unread:
        # Links to one file need no reading.
        (twins if is_one_file(numbers) else by_digest).append(numbers)
    digests.read(file for numbers in by_digest for number in numbers for file in files_of(number))
    for numbers in by_digest:
        twins += _ties(numbers, [_key_of_bytes(files_of(number), digests) for number in numbers])
    return twins
