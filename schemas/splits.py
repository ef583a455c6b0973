"""The flags of every job that divides its inputs into train, val and test."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from recordmill.schemas.config import (
    FilePath,
    JobConfig,
    Operational,
    Pattern,
    ReadsTables,
    Seed,
    Words,
    count_or,
    lower_case,
)

SPLITS = ("train", "val", "test")
# Ratios this near to a sum of 1 are meant to be all of the data, as thirds typed out are.
RATIO_TOLERANCE = 1e-6
_SPLIT_WORD = "(train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?)"
# What --split_by is taken to be where the inputs' layout names the splits. The files of rows may
# do so themselves, as train-00000-of-00008.parquet and mnist_test.csv do.
SPLIT_FOLDERS = rf"(?i)(?:^|/){_SPLIT_WORD}/"
SPLIT_FILES = rf"(?i)(?:^|[/:=]|[-_.](?=[^/]*$)){_SPLIT_WORD}(?:/|$|[-_.\d][^/]*$)"


def is_training(split: str) -> bool:
    """A fold is."""
    return split not in ("val", "test")


def shares_of(train: float, val: float, folds: int | None = None) -> dict[str, float]:
    """Returns every split that there may be, with its share. Folds divide what is not test."""
    if train + val < 1 - RATIO_TOLERANCE:
        shares = {"train": train, "val": val, "test": 1 - train - val}
    else:
        shares = {"train": train if val else 1.0, "val": 1 - train if val else 0.0, "test": 0.0}
    if not folds:
        return shares
    fold = (1 - shares["test"]) / folds
    return {f"fold{at}": fold for at in range(folds)} | {"test": shares["test"]}


def check_ratios(train: float, val: float) -> None:
    if train + val > 1 + RATIO_TOLERANCE:
        raise ValueError("--train_size and --validation_size add up to more than 1")


class SplitConfig(JobConfig, ReadsTables):
    placing = JobConfig.placing | {
        *("train_size", "validation_size", "shuffle", "split_mode", "freeze", "folds", "split_by"),
        *("group_by", "samples", "name_column", "group_column", "stratify_column", "split_column"),
        *("keep_columns", "classes", "inputs", "literal_cells", "duplicates"),
    }
    remedy_for_one_input: ClassVar[str] = "Add inputs"
    """How to fill several splits if there is only one input."""

    train_size: Annotated[float, Field(gt=0, le=1)]
    """The share of the inputs for training, such as 0.8."""
    validation_size: Annotated[float, Field(ge=0, le=1)]
    """The share for validation. The rest is the test set."""
    threads: Annotated[int | None, count_or(), Operational] = None
    """The number of local workers, if not one per core."""
    shuffle: bool | Literal["records"] = True
    seed: Seed = 0
    """Decides the splits and the order."""
    group_by: Pattern | None = None
    """Keep inputs in one split if this regular expression finds the same text in their paths."""
    duplicates: Annotated[Literal["together", "drop", "ignore"], BeforeValidator(lower_case)] = (
        "together"
    )
    """Inputs with identical content: together keeps them in one split; drop leaves out the copy in
    val or test where groups or given splits part them; ignore does not compare content."""
    split_mode: Annotated[Literal["exact", "stable", "keep"], BeforeValidator(lower_case)] = "keep"
    """keep leaves each input where the last run put it; exact draws the splits anew, to meet the
    ratios; stable assigns by hash, so that another output folder gets the same splits."""
    freeze: Words = ()
    """Let nothing new into these splits, and fail if a record in them changes. Implies keep."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Write this many folds in place of train and val. Any test set stays apart."""
    split_by: Pattern | None = None
    """Take the split from the path, where this regular expression finds train, val or test."""
    samples: FilePath | None = None
    """A CSV or TSV table with a row for each input."""
    name_column: str | None = None
    """The table's column that names the inputs, if not the one that fits them."""
    group_column: Words = ()
    """Keep inputs in one split if they agree in these columns."""
    stratify_column: str | None = None
    """Balance this column's classes across the splits."""
    split_column: str | None = None
    """Take the split from this column. The ratios place any input whose cell is empty."""
    keep_columns: Words = ()
    """Write these columns into the records, as text."""
    classes: Words = ()
    """The names in --stratify_column, in their order. Without it, each keeps its last number."""

    @property
    def shares(self) -> dict[str, float]:
        """Every split that there may be, with its share of the inputs."""
        return shares_of(self.train_size, self.validation_size, self.folds)

    @property
    def is_split(self) -> bool:
        """Whether more than one split was asked for."""
        has_ratios = self.shares.get("train") != 1
        return has_ratios or bool(self.split_by or self.split_column)

    @property
    def is_grouped(self) -> bool:
        return bool(self.group_by or self.group_column)

    @property
    def has_a_table(self) -> bool:
        return bool(self.samples)

    @property
    def has_classes(self) -> bool:
        return bool(self.stratify_column)

    @property
    def cells_as_values(self) -> list[str]:
        """`--literal_cells`, and whatever `--classes` lists, since that is a class."""
        classes = self.classes if self.stratify_column else ()
        return [*self.literal_cells, *(f"{self.stratify_column}={name}" for name in classes)]

    @property
    def named_columns(self) -> list[str]:
        """Those that the flags name."""
        single = self.name_column, self.stratify_column, self.split_column
        return [*filter(None, single), *self.group_column, *self.keep_columns]

    def agrees_with(self, stored: Mapping[str, Any]) -> bool:
        if self.split_mode == "keep":
            # It leaves the splits as they are, however they were drawn.
            stored = {**stored, "split_mode": "keep"}
        return super().agrees_with(stored)

    @model_validator(mode="before")
    @classmethod
    def _needs_no_ratios(cls, values: Any) -> Any:
        if isinstance(values, dict) and any(map(values.get, ("folds", "split_by", "split_column"))):
            return {"train_size": 1.0, "validation_size": 0.0} | values
        return values

    @model_validator(mode="after")
    def _splits_agree(self) -> Self:
        check_ratios(self.train_size, self.validation_size)
        if self.named_columns and not self.has_a_table:
            raise ValueError(f"the column '{self.named_columns[0]}' needs a table: give --samples")
        for one, other in ("group_by", "group_column"), ("split_by", "split_column"):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"give only one of --{one} and --{other}")
        if self.classes and not self.has_classes:
            raise ValueError("--classes needs --stratify_column")
        if self.stratify_column and self.split_mode == "stable":
            raise ValueError("a hash cannot balance classes: use --split_mode keep, not stable")
        odd = set(self.freeze) - self.shares.keys()
        if odd:
            raise ValueError(f"--freeze: '{min(odd)}' is not one of {', '.join(self.shares)}")
        return self


class OptionalSplits(SplitConfig):
    """For a job that leaves its inputs undivided unless it is asked."""

    train_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the inputs for training, such as 0.8. At 1 there are no splits."""
    validation_size: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share for validation. The rest is the test set."""

    @model_validator(mode="after")
    def _has_splits_to_steer(self) -> Self:
        steers = self.is_grouped, self.stratify_column, self.freeze, self.split_mode == "stable"
        if any(steers) and not self.is_split:
            raise ValueError("there are no splits to steer: give --train_size under 1, or --folds")
        return self
