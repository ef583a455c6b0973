"""A seekable file on top of ranged requests."""

import collections
import io
from collections.abc import Callable
from typing import Any

_MOST_READ_AHEAD = 16 << 20
# HDF5 reads its index between chunks, so several places in the file are in use at once.
_WINDOWS = 4
_NEARBY = 64 << 10


class RangedReader(io.RawIOBase):
    """Fetches at most one and a half times the bytes that are read from it.

    A read just beyond an earlier one spends what is left of that allowance on reading ahead,
    so a scan needs few requests, and scattered reads fetch nothing extra.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._delivered = self._fetched = 0
        self._windows: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=_WINDOWS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        stop = min(start + len(target), self._size)
        while self._position < stop:
            offset, data = self._window_for(stop)
            piece = memoryview(data)[self._position - offset : stop - offset]
            target[self._position - start : self._position - start + len(piece)] = piece
            self._position += len(piece)
            self._delivered += len(piece)
        return self._position - start

    def _window_for(self, stop: int) -> tuple[int, bytes]:
        start, ahead = self._position, 0
        for window in list(self._windows):
            end = window[0] + len(window[1])
            if window[0] <= start < end:
                self._windows.remove(window)
                self._windows.append(window)
                return window
        for window in list(self._windows):
            if 0 <= start - window[0] - len(window[1]) <= _NEARBY:
                self._windows.remove(window)
                allowance = self._delivered * 3 // 2 - self._fetched
                ahead = max(0, min(allowance, _MOST_READ_AHEAD, self._size - stop))
        self._fetched += stop + ahead - start
        self._windows.append((start, self._fetch(start, stop + ahead)))
        return self._windows[-1]
