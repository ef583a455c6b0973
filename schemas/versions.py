"""The configs of the commands that work on a dataset's versions."""

from typing import Annotated

from pydantic import Field

from recordmill.schemas.config import AnyPath, Config, Positional, count_or

VersionNumber = Annotated[int, Field(ge=1), Positional]


class _OfADataset(Config):
    path: Annotated[AnyPath, Positional]
    """A dataset's folder; or one of its files, if several datasets share that."""


class VersionsConfig(_OfADataset):
    """List a dataset's versions, with their counts, their disk and what changed."""


class DiffConfig(_OfADataset):
    """Show the inputs, settings and classes that differ between two versions."""

    first: VersionNumber
    """The number of the version to compare with."""
    second: VersionNumber
    """The number of the other."""


class CheckoutConfig(_OfADataset):
    """Make an earlier version's data current again, or give it a folder of its own."""

    version: VersionNumber
    """Its number."""
    to: AnyPath | None = None
    """Leave the dataset as it is, and link that version's files into this new folder."""


class PruneConfig(_OfADataset):
    """Delete a dataset's older versions."""

    keep: Annotated[int, count_or()]
    """How many of the newest to keep."""
