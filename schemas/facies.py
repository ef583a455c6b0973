"""The facies job's config. Its records are those of the pyramids job."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from recordmill.schemas.config import (
    AnyPath,
    BlockLimit,
    JobConfig,
    Limit,
    TextLimit,
    lower_case,
    split_list,
)
from recordmill.schemas.pyramids import UPSTREAM_SEED, LegacySeed, Side, StackPath

SETS = ("TrainingData", "TestData")
MAPS_SUFFIX = "-2probimages.tfrecords"
WELLS_SUFFIX = "-3wellfacies.tfrecords"
Positive = Annotated[int, Field(gt=0)]
# Grids may be stored as float64, which cannot tell larger whole numbers apart.
Code = Annotated[int, Field(gt=-(2**53), lt=2**53)]


class FaciesConfig(JobConfig, TextLimit, BlockLimit):
    """Turn facies models into GANSim's training and test sets."""

    job = "facies"
    example = "--models channels.gslib --parameters channels.csv --output_dir out"

    models: StackPath
    """GSLIB text with a column for each model, or an array (N, H, W) as PATH[:DATASET]."""
    output_dir: AnyPath
    """Where the folders TrainingData and TestData go."""
    grid_size: Annotated[tuple[Positive, Positive] | None, BeforeValidator(split_list)] = None
    """A GSLIB grid's NX,NY, if its title line lacks them and it is not square."""
    codes: Annotated[tuple[Code, Code, Code], BeforeValidator(split_list)] = (0, 1, 2)
    """The codes of mud, channel and levee."""
    resolution: Side | None = None
    """Cut each grid into windows of this side. Without it, each grid is one model."""
    stride: Positive | None = None
    """The step between windows, if not their side."""
    flip: bool = True
    """Double the training set with every model flipped top to bottom."""
    pyramid_rule: Annotated[Literal["mode", "mean"], BeforeValidator(lower_case)] = "mode"
    """Whether a smaller level takes the most frequent value of each block, or its mean."""
    train_size: Annotated[float, Field(gt=0)] = 0.9
    """The training set's share, or above 1 its number of models, flipped ones included."""
    split_mode: Annotated[Literal["keep", "exact"], BeforeValidator(lower_case)] = "keep"
    """keep leaves each model in the set that it was in; exact draws the sets again."""
    separate_flips: bool = False
    """Split at random after flipping, to repeat GANSim's own sets. Test models are then flips of
    training models, and may repeat or overlap them."""
    parameters: AnyPath | None = None
    """A table with a row per model and the columns orientation, width, and sinuosity or amplitude
    and wavelength."""
    label_file: AnyPath | None = None
    """Or finished labels, as .npy or text, with a row per model and then one per flipped model."""
    prob_maps: StackPath | None = None
    """Your own probability maps, as (N, R, R), or (N, M, R, R) for M per model."""
    wells: StackPath | None = None
    """Your own wells, likewise: 0 none, 1 mud, 2 channel or levee."""
    seed: LegacySeed = UPSTREAM_SEED
    """Decides the split, the order and the wells. The default is that of GANSim."""
    max_models: Limit = 10**7
    """Refuse more models or windows than this."""
    max_cells: Limit = 10**10
    """Refuse models or windows that have more cells than this in all."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if len(set(self.codes)) < 3:
            raise ValueError("--codes must be three different numbers")
        if self.parameters and self.label_file:
            raise ValueError("give only one of --parameters and --label_file")
        if self.stride and not self.resolution:
            raise ValueError("--stride needs --resolution")
        if self.train_size > 1 and self.train_size % 1:
            raise ValueError("--train_size must be a share up to 1, or a whole number")
        return self
