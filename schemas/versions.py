"""The configs of the commands that work on a dataset's versions."""

from typing import Annotated, Self

from pydantic import Field, model_validator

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
    """Delete a dataset's older versions, or one input's records from every version."""

    keep: Annotated[int | None, count_or()] = None
    """Delete all but this many of the newest versions."""
    input: str | None = None
    """Take this input's records out of every version, by its name in 'recordmill inputs'."""

    @model_validator(mode="after")
    def _says_what_goes(self) -> Self:
        if self.keep is None and self.input is None:
            raise ValueError("give --keep or --input")
        return self
