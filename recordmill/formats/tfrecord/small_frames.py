"""Finding and checking thousands of small frames at once, since a Python loop takes 1 µs each."""

import functools

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.tfrecord.framing import (
    FOOTER,
    HEADER,
    OVERHEAD,
    crc32c,
    mask_crcs,
    unmask_crcs,
)

_MOST_LENGTH = 1 << 16
# Four bytes that take the CRC32C register from all zeros to all ones, its starting value.
_RESTART = 0x641F6454


@functools.cache
def _header_crcs() -> NDArray[np.uint32]:
    """Returns the header checksum for each length below `_MOST_LENGTH`. CRC32C is linear."""
    low, high = (
        np.array([crc32c((byte << shift).to_bytes(8, "little")) for byte in range(256)], np.uint32)
        for shift in (0, 8)
    )
    return mask_crcs((high[:, None] ^ low ^ low[0]).ravel())


def _at_every_offset(data: NDArray[np.uint8], dtype: str) -> NDArray[np.uint32]:
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def header_candidates(data: NDArray[np.uint8], length_bytes: int) -> NDArray[np.int64]:
    """Returns each offset where a header could start whose length fits in `length_bytes`."""
    count = len(data) - HEADER.size + 1
    if count <= 0:
        return np.empty(0, np.int64)
    is_zero = data == 0
    # A checksum of four zeros is passed over, or a run of zeros would be all candidates.
    found = ~(is_zero[8:-3] & is_zero[9:-2] & is_zero[10:-1] & is_zero[11:])
    for byte in range(length_bytes, 8):
        found &= is_zero[byte : byte + count]
    return np.flatnonzero(found)


def intact_prefix(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Returns the ends of the small frames with which `data` starts, if all of them are intact.

    It may stop early, or return none; the caller goes on one frame at a time.
    """
    starts = header_candidates(data, 2)
    if not len(starts):
        return starts
    words = _at_every_offset(data, "<u4")
    lengths = words[starts]
    is_header = words[starts + 8] == _header_crcs().take(lengths)
    starts = starts[is_header]
    ends: NDArray[np.int64] = starts + lengths[is_header] + OVERHEAD
    # The chain breaks at a large frame, at damage, and at a header inside a payload.
    breaks = np.flatnonzero((starts != np.append(0, ends[:-1])) | (ends > len(data)))
    if len(breaks):
        starts, ends = starts[: breaks[0]], ends[: breaks[0]]
    return ends if len(ends) and _payloads_match(data, starts, ends) else ends[:0]


def _payloads_match(
    data: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> bool:
    """Checks every payload's CRC32C in one pass of the processor's CRC instruction.

    In a copy, each header becomes bytes that restart the register, and each footer the bytes that
    clear it if the payload is right. So the register ends clear if all payloads are right, and
    otherwise only by the same 1 in 2^32 chance with which a single CRC misses damage.
    """
    copy = data[: ends[-1]].copy()
    words, footers = _at_every_offset(copy, "<u4"), ends - FOOTER.size
    words[footers] = ~unmask_crcs(words[footers])
    words[starts] = 0
    words[starts + 8] = _RESTART
    return crc32c(copy[HEADER.size :].data) == 0xFFFFFFFF
