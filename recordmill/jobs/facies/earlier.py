"""The set that each model was in before, by the digest of its cells."""

import base64
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.parent import Parent
from recordmill.errors import UsageError
from recordmill.schemas.facies import FaciesConfig

DIGEST_BYTES = 16
DIGEST = np.dtype(f"S{DIGEST_BYTES}")
Digests = NDArray[np.bytes_]

_DRAW_AGAIN = "Run once with --split_mode exact to draw the sets again."


class Members(NamedTuple):
    """The models that were ever in each set, also those that are gone."""

    train: Digests = np.zeros(0, DIGEST)
    test: Digests = np.zeros(0, DIGEST)

    def with_those_of(self, now: "Members") -> "Members":
        """Raises if a model would change its set."""
        moved = np.isin(now.train, self.test).sum() + np.isin(now.test, self.train).sum()
        if moved:
            raise UsageError(
                f"{moved:,} models would move between the training and the test set, since they "
                f"share cells with models of both. {_DRAW_AGAIN}"
            )
        return Members(np.union1d(self.train, now.train), np.union1d(self.test, now.test))

    def as_memo(self) -> dict[str, Any]:
        encoded = (base64.b64encode(each.astype(DIGEST).tobytes()).decode() for each in self)
        return dict(zip(self._fields, encoded, strict=True)) if len(self.test) else {}


def earlier_members(parent: Parent, config: FaciesConfig) -> Members:
    """Is empty if there was no test set, or one that parted a model from its flips."""
    memo = parent.catalogue.header.memo if parent.catalogue else {}
    if config.split_mode == "exact" or "test" not in memo or not parent.manifest:
        return Members()
    for name in "train_size", "seed", "separate_flips":
        before, now = parent.manifest.config.get(name), getattr(config, name)
        if before != now:
            raise UsageError(
                f"The models in {config.output_dir} keep their sets, but --{name} was {before} and "
                f"is {now}. {_DRAW_AGAIN}"
            )
    return Members(*(np.frombuffer(base64.b64decode(memo[key]), DIGEST) for key in Members._fields))
