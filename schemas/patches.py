"""The patches job's config."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from recordmill.schemas.annotations import PLACING
from recordmill.schemas.config import (
    AnyPath,
    Cumulative,
    ImageJobConfig,
    Limit,
    Operational,
    Shards,
    Share,
    SizesShards,
    Words,
    count_or,
    lower_case,
    split_list,
)
from recordmill.schemas.pairs import MaskConfig
from recordmill.schemas.splits import SplitConfig
from recordmill.schemas.volumes import (
    AlignsMasks,
    Axes,
    Volume,
    VolumeJobConfig,
    orientation_code,
    voxel_sizes,
)

DEFAULT_IGNORE_LABEL = 255
AUTO = "auto"


def _sides(value: object) -> object:
    numbers = split_list(value.lower().replace("x", ",") if isinstance(value, str) else value)
    if isinstance(numbers, list | tuple) and len(numbers) not in (2, 3):
        raise ValueError("expected y,x or z,y,x, such as 256,256 or 32,128,128")
    return numbers


def _volumes(value: object) -> object:
    if isinstance(value, str):
        return [each for each in value.split(",") if each.strip()]
    return value if isinstance(value, list | tuple) else [value]


def _spacing(value: Any) -> object:
    if value is None or lower_case(value) == AUTO:
        return lower_case(value)
    sizes: Any = split_list(value.lower().replace("x", ",") if isinstance(value, str) else value)
    try:
        return voxel_sizes(list(map(float, sizes)))
    except (TypeError, ValueError):
        raise ValueError("expected auto, or z,y,x in mm, such as 2.5,0.8,0.8") from None


def _methods(value: object) -> object:
    words = split_list(value)
    return list(map(lower_case, words)) if isinstance(words, list | tuple) else words


Method = Literal["ct", "zscore", "percentile", "none"]
Unit = Literal["m", "cm", "mm", "um", "nm", "angstrom"]
Sides = Annotated[tuple[Annotated[int, Field(gt=0, lt=2**31)], ...], BeforeValidator(_sides)]


class PatchesConfig(
    SplitConfig, MaskConfig, AlignsMasks, VolumeJobConfig, ImageJobConfig, SizesShards
):
    """Cut images or volumes, with or without masks, into shuffled records of one size."""

    job = "patches"
    example = (
        "--image_dir stacks --mask_suffix _mask.tif --patch_size 16,32,32 "
        "--output_dir out --train_size 0.7"
    )
    placing = SplitConfig.placing | PLACING | {"class_names"}
    remedy_for_one_input = "Divide it with --split_axis, add sources"

    patch_size: Sides = ()
    """y,x for images, or z,y,x for volumes. 1,y,x cuts a volume's slices. It is required, unless
    --settings_from gives it."""
    output_dir: AnyPath
    """Where train-, val- and test-SSSSS-of-NNNNN go."""
    image: Annotated[tuple[Volume, ...], BeforeValidator(_volumes), Cumulative] = ()
    """One image or volume in any format, as PATH[:DATASET]. Several are its channels."""
    mask: Volume | None = None
    """Its mask, likewise."""
    image_dir: AnyPath | None = None
    """Or a folder of many. Its subfolders are searched too."""
    image_suffix: str | None = None
    """How the images' names end, in any letter case, if the folder holds several kinds."""
    series: Words = ()
    """The DICOM series to take: by modality, number, name, or words of the description."""
    channel_suffixes: Words = ()
    """Or, with a file for each channel, how those end, such as _0000.nii.gz,_0001.nii.gz."""
    mask_suffix: str | None = None
    """What follows the stem in a mask's name. With --mask_dir it is the images' by default."""
    image_dataset: str | None = None
    """The array to take from each image's file, if that holds several."""
    mask_dataset: str | None = None
    """Likewise for masks. Without another flag for masks, it is in the image's own file."""
    mask_axes: Axes | None = None
    """As --axes, for masks that differ from their images."""
    masks: bool | None = None
    """Take the masks that come with the images: DICOM-SEG, RTSTRUCT, or a Decathlon folder's.
    Without the flag they are taken if there are any."""
    segments: Words = ()
    """The named segments to keep, in the order of their class ids from 1. Without it, all."""
    overlaps: Annotated[Literal["channels", "order"] | None, BeforeValidator(lower_case)] = None
    """Where segments overlap: channels gives each a channel of 0 and 1; with order, a later one of
    --segments covers an earlier one. Without it, an overlap is a reject."""
    channels: Words = ()
    """The channels to keep, in this order: numbers from 0, or the names that the file gives."""
    match_channel_names: bool = True
    """Put named channels in one order, and refuse a source that names others."""
    orientation: Annotated[str, AfterValidator(orientation_code)] | None = None
    """Where in the body x, y and z point, such as RAS, if not as in most sources of the
    first version. With stored, no source is turned."""
    spacing: Annotated[tuple[float, ...] | Literal["auto"] | None, BeforeValidator(_spacing)] = None
    """Resample to this z,y,x in mm, or with auto to what nnU-Net would choose for train."""
    normalize: Annotated[tuple[Method, ...], BeforeValidator(_methods)] = ()
    """Rescale the values, by one method or one for each channel: ct by train's foreground, zscore
    by each source's mean and deviation, percentile by its 0.5th and 99.5th, or none."""
    refit: Annotated[bool, Operational] = False
    """Fit the orientation, --spacing auto and --normalize ct again, to today's sources."""
    settings_from: AnyPath | None = None
    """Cut as this dataset was cut, with what was fitted for it, as inference needs."""
    spacing_unit: Annotated[Unit | None, BeforeValidator(lower_case)] = None
    """The unit of the files that give a spacing without one."""
    apply_exif: bool | None = None
    """Turn pictures upright by their EXIF orientation. Without the flag they are, unless the mask
    fits only the stored pixels; if it fits both, the source is refused."""
    stride: Sides | None = None
    """The grid's step, if not the patch's size. In val and test it is at most that size."""
    pad: bool = False
    """Fill up a source that is smaller than a patch: with 0, and its mask with --ignore_label."""
    ignore_label: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    """The class id that is no foreground: that of padding (255 without this flag), and of values
    that --class_ids lacks (rejects without it)."""
    patches_per_source: Annotated[int | None, count_or()] = None
    """Draw this many patches from each training source at random, in place of the grid."""
    foreground_share: Share | None = None
    """Centre this share of them, such as 0.5, on a voxel of foreground."""
    balance_classes: bool = False
    """Centre as many on each class of a source; with --foreground_share, each but 0."""
    min_foreground: Share | None = None
    """Drop training patches in which less than this share is foreground."""
    split_axis: Annotated[Literal["z", "y", "x"] | None, BeforeValidator(lower_case)] = None
    """Split each source itself along this axis, into a region for each split."""
    train_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the sources for training, such as 0.8."""
    validation_size: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share for validation. The rest is the test set."""
    shards: Shards | None = None
    """N shards per split, or with auto as many as the runner likes, through WriteToTFRecord.
    Without it, one for every 256 MB."""
    shuffle: Annotated[
        bool | Literal["records"],
        AfterValidator(lambda value: value and "records"),
        Field(validate_default=True),
    ] = True
    """Split in a seeded random order, and mix each split's patches across its sources."""
    max_pixels: Limit = 1 << 30
    """Refuse a PNG, JPEG or other image that is decoded whole, if it has more pixels than this."""
    max_records: Limit = 5 * 10**7
    """Refuse to cut more patches than this."""

    @property
    def has_masks(self) -> bool:
        return any(
            [self.mask, self.mask_dataset, self.has_mask_files, self.masks, self.annotations]
        )

    @property
    def flag_for_masks(self) -> str | None:
        """One that was given, and that means nothing without masks."""
        names = "class_ids class_names ignore_label mask_axes segments overlaps foreground_share"
        return self._first_given(f"{names} balance_classes min_foreground")

    def methods(self, channels: int) -> tuple[Method, ...]:
        """Returns how each channel is normalised, or nothing if none is."""
        return self.normalize * channels if len(self.normalize) == 1 else self.normalize

    @property
    def has_mask_files(self) -> bool:
        return any([self.mask_dir, self.mask_suffix, self.mask_pattern])

    @property
    def size_zyx(self) -> tuple[int, ...]:
        return (1, *self.patch_size)[-3:]

    @property
    def stride_zyx(self) -> tuple[int, ...]:
        return (1, *(self.stride or self.patch_size))[-3:]

    @property
    def samples_patches(self) -> bool:
        """Whether the flags leave some voxels out of the patches."""
        skips = any(step > side for step, side in zip(self.stride_zyx, self.size_zyx, strict=True))
        return skips or bool(self.patches_per_source or self.min_foreground)

    @property
    def padding_label(self) -> int:
        return DEFAULT_IGNORE_LABEL if self.ignore_label is None else self.ignore_label

    def _first_given(self, names: str) -> str | None:
        given = (name for name in names.split() if getattr(self, name) not in (None, (), False, {}))
        return next(given, None)

    def _refuse(self, names: str, why: str) -> None:
        name = self._first_given(names)
        if name:
            raise ValueError(f"--{name} {why}")

    def _check_sides(self) -> None:
        for name in "stride", "spacing":
            sides = getattr(self, name)
            if isinstance(sides, tuple) and len(sides) != len(self.patch_size):
                raise ValueError(f"--{name} needs as many numbers as --patch_size")
        if self.folds and self.samples_patches:
            raise ValueError(
                "each of the --folds is validated on in its turn, so all must cover their sources. "
                "Leave out --patches_per_source, --min_foreground and a --stride over the patch's "
                "size, or build each fold's train and val with --split_column"
            )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.image) == bool(self.image_dir):
            raise ValueError("give one of --image and --image_dir")
        if self.image:
            names = "image_suffix channel_suffixes image_glob mask_dir mask_suffix mask_pattern"
            self._refuse(names, "needs --image_dir. With --image, give --mask")
        else:
            self._refuse("mask", "needs --image. With --image_dir, give --mask_dir")
        if self.channel_suffixes:
            self._refuse("image_suffix", "and --channel_suffixes exclude each other")
        if self.masks is False:
            self._refuse(
                "mask mask_dataset mask_dir mask_suffix mask_pattern annotations", "gives masks"
            )
        if self.settings_from:
            self._refuse("refit", "and --settings_from exclude each other")
        if self.overlaps == "order" and not (self.segments or self.class_names):
            raise ValueError("--overlaps order needs --segments, with the one on top last")
        if self.patches_per_source:
            self._refuse("stride", "and --patches_per_source exclude each other")
        else:
            self._refuse("foreground_share balance_classes", "needs --patches_per_source")
        if self.patch_size:
            self._check_sides()
        elif not self.settings_from:
            raise ValueError("--patch_size is required")
        if self.split_axis:
            names = "group_by group_column stratify_column split_by split_column"
            self._refuse(names, "and --split_axis exclude each other")
            if sum(map(bool, self.shares.values())) < 2:
                raise ValueError("--split_axis needs a --train_size below 1, or --folds")
        if self.class_ids and not 0 <= self.padding_label < 1 << 16:
            raise ValueError("with --class_ids, --ignore_label must be from 0 to 65,535")
        return self
