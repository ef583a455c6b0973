"""Reading input files, with errors that can become rejects."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from tokenize import TokenError
from typing import IO, Any, TypeVar

from recordmill import storage
from recordmill.errors import TRY_AGAIN, InputError, RecordmillError
from recordmill.formats.folders import each_file_below
from recordmill.schemas.manifest import OWN_FOLDER
from recordmill.storage import FileInfo

T = TypeVar("T")
U = TypeVar("U")
# What NumPy raises for a damaged .npy file.
NPY_ERRORS = (
    ValueError,
    EOFError,
    IndexError,
    TypeError,
    MemoryError,
    OverflowError,
    SyntaxError,
    TokenError,
)
OUT_OF_MEMORY = "there was not enough memory to convert it."
_OUR_OWN_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE)
# A remote slide is open as a copy on this machine's disk.
_MOST_KEPT_OPEN = 2


def map_inputs(check: Callable[[T], U], inputs: Iterable[T], *, is_remote: bool) -> list[U]:
    """Maps in order. Requests to an object store mostly wait, so those overlap."""
    if not is_remote:
        return list(map(check, inputs))
    with ThreadPoolExecutor(storage.PARALLEL_REQUESTS) as pool:
        return list(pool.map(check, inputs))


def is_folder(path: str) -> bool:
    if storage.is_url(path):
        return not storage.stat(path) and any(storage.list_files(path, recursive=True))
    return os.path.isdir(path)


def data_files_below(folder: str) -> Iterator[FileInfo]:
    """Leaves out what recordmill keeps there for itself."""
    for file in each_file_below(folder):
        if f"/{OWN_FOLDER}/" not in file.path[len(folder) :]:
            yield file


def _number_for(*facts: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest())


def folder_info(path: str) -> FileInfo | None:
    """Sums up all files below a folder, of which a store may have millions, as one.

    In place of a time it has a digest of their names, sizes and times.
    """
    size = times = stamps = 0
    for file in data_files_below(path):
        size += file.size
        times += _number_for(file.path[len(path) :], file.size, file.modified_ns)
        stamps += _number_for(file.stamp)
    return FileInfo(path, size, times % 2**63, stamps % 2**63) if times else None


def check_unchanged(files: Iterable[FileInfo]) -> None:
    for file in files:
        now = storage.stat(file.path) or folder_info(file.path)
        # An object store's listing and its answer for one object may round the time differently.
        tick_ns = 10**9 if storage.is_url(file.path) else 1
        if not now or now.size != file.size or abs(now.modified_ns - file.modified_ns) >= tick_ns:
            raise InputError(file.path, "it changed or went away during the run.", TRY_AGAIN)


@contextlib.contextmanager
def blaming(path: str, files: Sequence[FileInfo] = ()) -> Iterator[None]:
    """Turns whatever one input raises into its InputError, and so does a change to its files.

    Keep the block to reading and converting. Our other errors, such as a lost network, pass.
    """
    try:
        yield
    except InputError:
        check_unchanged(files)
        raise
    except RecordmillError:
        raise
    except MemoryError as error:
        remedy = "Run fewer workers with --direct_num_workers, or cut it into smaller pieces."
        raise InputError(path, OUT_OF_MEMORY, remedy) from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            if error.errno in _OUR_OWN_TROUBLE:
                raise
            named = error.filename if any(error.filename == each.path for each in files) else path
            raise InputError(named, f"{error.strerror}.", TRY_AGAIN) from error
        check_unchanged(files)
        reason = f"converting it raised {type(error).__name__}: {str(error)[:300].rstrip('.')}."
        raise InputError(path, reason, "If the file is sound, please report this.") from error
    check_unchanged(files)


def opened_input(path: str) -> IO[bytes]:
    with blaming(path):
        return storage.open_file(path)


def read_input(path: str) -> bytes:
    with blaming(path), storage.open_file(path) as file:
        return file.read()


def stat_input(path: str, *, or_folder: bool = False) -> FileInfo:
    file = storage.stat(path) or (folder_info(path) if or_folder else None)
    if file:
        return file
    raise InputError(path, "there is no such file.", "Check the path.")


class OpenFiles(dict[Any, tuple[contextlib.ExitStack, Any]]):
    """The files that a worker keeps open from one unit of work to the next."""

    current = ContextVar["OpenFiles | None"]("open_files", default=None)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer = self.current.get()
        self.current.set(self)
        try:
            yield
        finally:
            self.current.set(outer)

    def close(self, but: int = 0) -> None:
        while len(self) > but:
            self.pop(next(iter(self)))[0].close()


@contextlib.contextmanager
def kept_open(
    opener: Callable[..., contextlib.AbstractContextManager[T]],
    *arguments: Any,
    most: int = _MOST_KEPT_OPEN,
) -> Iterator[T]:
    """As `opener(*arguments)`, but on a worker the file stays open unless the block fails."""
    files, key = OpenFiles.current.get(), (opener, arguments)
    kept = files.pop(key, None) if files else None
    with kept[0] if kept else contextlib.ExitStack() as stack:
        opened = kept[1] if kept else stack.enter_context(opener(*arguments))
        yield opened
        if files is not None:
            files[key] = stack.pop_all(), opened
            files.close(but=most)
