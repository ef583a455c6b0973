"""The flags of every job that divides its inputs into train, val and test."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from recordmill.schemas.config import JobConfig, Operational, Seed, count_or, lower_case

SPLITS = ("train", "val", "test")
# Ratios this near to a sum of 1 are meant to be all of the data, as thirds typed out are.
RATIO_TOLERANCE = 1e-6


class SplitConfig(JobConfig):
    train_size: Annotated[float, Field(gt=0, le=1)]
    """The share of the inputs for training, such as 0.8."""
    validation_size: Annotated[float, Field(ge=0, le=1)]
    """The share for validation. The rest is the test set."""
    threads: Annotated[int | None, count_or(), Operational] = None
    """The number of local workers, if not one per core."""
    shuffle: bool | Literal["records"] = True
    seed: Seed = 0
    """Decides the splits and the order."""
    group_by: str | None = None
    """Keep inputs in one split if this regular expression finds the same text in their paths."""
    split_mode: Annotated[Literal["exact", "stable"], BeforeValidator(lower_case)] = "exact"
    """exact meets the ratios; stable assigns by hash, so new files never move old ones."""

    @field_validator("group_by")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern

    @model_validator(mode="after")
    def _ratios_fit(self) -> Self:
        if self.train_size + self.validation_size > 1 + RATIO_TOLERANCE:
            raise ValueError("--train_size and --validation_size add up to more than 1")
        return self
