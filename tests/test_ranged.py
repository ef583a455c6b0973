import io

import numpy as np
import pytest

from recordmill.storage.ranged import RangedReader

DATA = np.random.default_rng(0).bytes(3_000_000)


def counting_reader():
    requests = []

    def fetch(start, stop):
        assert 0 <= start < stop <= len(DATA)
        requests.append(stop - start)
        return DATA[start:stop]

    return RangedReader(len(DATA), fetch), requests


@pytest.mark.parametrize("seed", range(20))
def test_any_reads_are_right_and_fetch_at_most_half_as_much_again(seed):
    rng = np.random.default_rng(seed)
    (reader, requests), plain, delivered = counting_reader(), io.BytesIO(DATA), 0
    for _ in range(300):
        jumps = [(0, 1), (rng.integers(0, 5000), 1), (rng.integers(0, 3_100_000), 0), (-100, 2)]
        jump = jumps[rng.choice(4, p=[0.5, 0.3, 0.18, 0.02])]
        assert reader.seek(*jump) == plain.seek(*jump)
        size = int(rng.choice([0, 1, 12, 4000, 90_000]))
        data = reader.read(size)
        assert data == plain.read(size)
        delivered += len(data)
        assert sum(requests) <= 1.5 * delivered
    assert reader.read() == plain.read()


def test_a_scan_in_small_reads_needs_few_requests():
    reader, requests = counting_reader()
    assert b"".join(iter(lambda: reader.read(100), b"")) == DATA
    assert len(requests) < 40
    assert sum(requests) == len(DATA)
