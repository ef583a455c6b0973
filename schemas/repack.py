"""The repack job's config."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from recordmill.schemas.config import FilePath, JobConfig, NamesShards, Seed, lower_case
from recordmill.schemas.reading import HeedsManifests, NamesAKey, Paths
from recordmill.schemas.splits import check_ratios, shares_of

NO_KEY = "none"


class RepackConfig(JobConfig, HeedsManifests, NamesShards, NamesAKey):
    """Reshard, merge, compress, shuffle, deduplicate or split any TFRecord files."""

    job = "repack"
    example = "pairs --shuffle --shard_size 200MB --output out/part"

    paths: Paths
    """TFRecord files, folders, globs or NAME@N patterns, in the order in which they are merged."""
    output: FilePath
    """One file, or NAME@N for N shards. With splits, the names start with train-, val- or test-."""
    compression: Annotated[Literal["none", "gzip"] | None, BeforeValidator(lower_case)] = None
    """Without it, the output is gzip if its name ends in .gz."""
    shuffle: bool = False
    """Write the records in a uniformly random order."""
    seed: Seed = 0
    """Decides the splits and the order."""
    drop_duplicates: bool = False
    """Keep one of the records that are the same byte for byte: the first, in the last split."""
    merge_splits: bool = False
    """Make one set of the inputs' splits, which are otherwise kept apart."""
    train_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the records for training, such as 0.8. At 1 the inputs keep their splits."""
    validation_size: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share for validation. The rest is the test set."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Write this many folds in place of train and val. Any test set stays apart."""
    split_mode: Annotated[Literal["keep", "exact"], BeforeValidator(lower_case)] = "keep"
    """keep leaves each key or group where the last run put it; exact draws the splits anew, to
    meet the ratios."""
    key: str | None = None
    """Keep records in one split if they agree in this feature, such as a patient. Without it,
    those of one source or group stay together; with none, only identical ones do."""

    def _output_path(self) -> str:
        return self.output

    @property
    def is_gzip(self) -> bool:
        return self.compression == "gzip" or self.output.lower().endswith(".gz")

    @property
    def shares(self) -> dict[str, float]:
        return shares_of(self.train_size, self.validation_size, self.folds)

    @property
    def splits(self) -> list[str]:
        """The new ones. Without any, the inputs keep theirs."""
        shares = self.shares if self.train_size < 1 or self.folds else {}
        return [split for split, share in shares.items() if share]

    @property
    def chooses(self) -> bool:
        """Whether it depends on what a record holds where it goes, or whether it is kept."""
        return self.drop_duplicates or bool(self.splits)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        check_ratios(self.train_size, self.validation_size)
        if self.key and not self.splits:
            raise ValueError("--key steers the splits: give --train_size under 1, or --folds")
        if self.compression == "none" and self.is_gzip:
            raise ValueError("--compression is none, but the output's name ends in .gz")
        return self
