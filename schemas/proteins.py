"""The proteins job's config, and the record that the ISSEC detector reads."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    AnyPath,
    FilePath,
    Limit,
    Name,
    Shards,
    SizesShards,
    lower_case,
)
from recordmill.schemas.description import Feature, Member, Members
from recordmill.schemas.example import MAX_RECORD_BYTES, Example, encode_example
from recordmill.schemas.features import single_values
from recordmill.schemas.splits import OptionalSplits

KINDS = ("fasta", "ccmpred", "ss3", "pdb")
CHANNELS = 7
_NUMBERS = ("image/height", "image/width", "label/num_instances")
_BYTES = ("image/img_id", "image/encoded", "label/gt_boxes", "label/gt_masks", "label/encoded")
FEATURES = _NUMBERS + _BYTES


def record_bytes(length: int, boxes: int) -> int:
    return length**2 * (8 * CHANNELS + 1 + boxes) + 20 * boxes


class Protein(NamedTuple):
    """One chain of length L, with N contacts between its secondary structure elements."""

    name: str
    image: NDArray[np.float64]
    """(L, L, 7): the contact score, the row's three ss3 scores, and the column's."""
    boxes: NDArray[np.float32]
    """(N, 5): x1, y1, x2, y2 and the class: 1 helices, 2 parallel and 3 antiparallel strands."""
    masks: NDArray[np.uint8]
    """(N, L, L)."""

    def encode(self) -> bytes:
        return encode_example(
            {
                "image/img_id": self.name.encode(),
                "image/height": self.image.shape[:1],
                "image/width": self.image.shape[1:2],
                "image/encoded": np.asarray(self.image, "<f8").tobytes(),
                "label/num_instances": [len(self.boxes)],
                "label/gt_boxes": np.asarray(self.boxes, "<f4").tobytes(),
                "label/gt_masks": np.asarray(self.masks, np.uint8).tobytes(),
                "label/encoded": self.masks.sum(axis=0, dtype=np.uint8).tobytes(),
            }
        )

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        features = Example.FromString(payload).features.feature
        height, width, count = (features[name].int64_list.value[0] for name in _NUMBERS)
        name, image, boxes, masks = (features[name].bytes_list.value[0] for name in _BYTES[:4])
        return cls(
            name.decode(),
            np.frombuffer(image, "<f8").reshape(height, width, CHANNELS),
            np.frombuffer(boxes, "<f4").reshape(count, 5),
            np.frombuffer(masks, np.uint8).reshape(count, height, width),
        )

    @staticmethod
    def feature_spec() -> dict[str, Any]:
        tf = import_tensorflow()
        types = dict.fromkeys(_NUMBERS, tf.int64) | dict.fromkeys(_BYTES, tf.string)
        return {name: tf.io.FixedLenFeature([], kind) for name, kind in types.items()}

    @classmethod
    def parse(cls, payload: Any) -> dict[str, Any]:
        """For `tf.data.Dataset.map`: returns the four fields as tensors."""
        tf = import_tensorflow()
        record = tf.io.parse_single_example(payload, cls.feature_spec())
        height, width, count = (record[name] for name in _NUMBERS)

        def array(name: str, dtype: Any, *shape: Any) -> Any:
            return tf.reshape(tf.io.decode_raw(record[name], dtype), shape)

        return {
            "name": record["image/img_id"],
            "image": array("image/encoded", tf.float64, height, width, CHANNELS),
            "boxes": array("label/gt_boxes", tf.float32, count, 5),
            "masks": array("label/gt_masks", tf.uint8, count, height, width),
        }


def decode_protein(payload: bytes) -> dict[str, Any]:
    return Protein.decode(payload)._asdict() | single_values(payload, FEATURES)


def protein_members(_: bytes) -> Members:
    height, width, count = _NUMBERS

    def array(key: str, dtype: str, *sizes: str | int) -> Member:
        shape = tuple(each if isinstance(each, int) else None for each in sizes)
        return Member(key, Feature(dtype=dtype, shape=shape, stored="raw"), sizes)

    return {
        "name": Member("image/img_id", Feature.of("text", ())),
        "image": array("image/encoded", "float64", height, width, CHANNELS),
        "boxes": array("label/gt_boxes", "float32", count, 5),
        "masks": array("label/gt_masks", "uint8", count, height, width),
    }


def _first_and_last(value: object) -> object:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"\s*(\d+)\s*[-,]\s*(\d+)\s*", value)
    if not found:
        raise ValueError("expected the first and the last bin, such as 1-12")
    return found.groups()


class ProteinsConfig(OptionalSplits, SizesShards):
    """Turn protein contact maps and structures into detection records."""

    job = "proteins"
    example = "--data_dir chains --output_dir out"
    placing = OptionalSplits.placing | {"names", "clusters", "seed", "fasta"}

    data_dir: AnyPath | None = None
    """The folder that holds ccmpred/, ss3/, pdb/ and fasta/."""
    ccmpred_dir: Annotated[
        AnyPath | None, Field(validation_alias=AliasChoices("ccmpred_dir", "contacts_dir"))
    ] = None
    """The predicted contacts, such as NAME.ccmpred, .npy, .npz or .rr, if they are not under
    --data_dir. --contacts_dir is the same."""
    ss3_dir: AnyPath | None = None
    """The predicted secondary structure, NAME.ss3 or NAME.ss2, likewise."""
    pdb_dir: AnyPath | None = None
    """The structures, NAME.pdb or NAME.cif, likewise."""
    fasta_dir: AnyPath | None = None
    """The sequences, NAME.fasta, likewise."""
    fasta: FilePath | None = None
    """One FASTA file of all the sequences, in place of a folder."""
    seqres: bool = False
    """Take each full sequence from its structure's file, in place of FASTA."""
    ss3: bool = True
    """Read predicted secondary structure. With --no-ss3, its six channels are 0."""
    chain: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """The chain for names that carry none, such as A for AlphaFold's."""
    min_plddt: Annotated[float, Field(gt=0, le=100)] | None = None
    """Treat a predicted model's residues as unobserved if their pLDDT is below this, such as 70."""
    contact_key: str | None = None
    """The array to take from a .npz file of several."""
    contact_bins: Annotated[tuple[int, int] | None, BeforeValidator(_first_and_last)] = None
    """The bins of a distogram whose probabilities add up to a contact, from 0, such as 1-12."""
    strip_tokens: Annotated[Literal["both", "start", "end"] | None, BeforeValidator(lower_case)] = (
        None
    )
    """Cut the rows and columns of a language model's tokens from a matrix that has them."""
    raw_contacts: bool = False
    """Store a matrix as it is, even if it holds distances or fills only one triangle."""
    first_residue: Annotated[int, Field(ge=0, le=1)] | None = None
    """The number of the first residue in rows of i, j and score, if they do not show it."""
    clusters: FilePath | None = None
    """MMseqs2's cluster table or CD-HIT's .clstr file. Each cluster stays in one split. Without
    it, only close homologues do."""
    shuffle: bool = True
    """With splits: split and write in a seeded random order, and not in name order."""
    names: AnyPath | None = None
    """A file of names such as 1jjhA or 1jjh_A, which end in the chain. Without it, all found."""
    output_dir: Annotated[
        AnyPath, Field(validation_alias=AliasChoices("output_dir", "dataset_dir"))
    ]
    """The files go into its records/ folder. --dataset_dir is the same."""
    prefix: Name = "new_train_ss3"
    """The files are PREFIX_K.tfrecord, or with splits SPLIT-PREFIX_K.tfrecord."""
    shards: Shards = "auto"
    """N shards in the order of the names, or with auto as many as the runner likes, through
    WriteToTFRecord."""
    compression: Annotated[Literal["none", "gzip"], BeforeValidator(lower_case)] = "none"
    """With gzip the names end in .gz, and the trainer must be told."""
    min_identity: Annotated[float, Field(ge=0, le=1)] = 0.8
    """Reject a structure if fewer of its residues than this share match the sequence."""
    min_coverage: Annotated[float, Field(ge=0, le=1)] = 0.3
    """Reject a structure that has a backbone for less than this share of the sequence."""
    max_residues: Limit = 10_000
    """Refuse a sequence or a chain that is longer than this."""
    max_record_mb: Annotated[Limit, Field(le=MAX_RECORD_BYTES // 10**6)] = MAX_RECORD_BYTES // 10**6
    """Refuse a record of more MB than this. Protobuf allows no more than the default."""

    def folder(self, kind: str) -> str:
        return str(getattr(self, f"{kind}_dir") or f"{str(self.data_dir).rstrip('/')}/{kind}")

    @property
    def kinds(self) -> list[str]:
        """Those of which each protein has a file."""
        unused = {"fasta": self.fasta or self.seqres, "ss3": not self.ss3}
        return [kind for kind in KINDS if not unused.get(kind)]

    @property
    def is_grouped(self) -> bool:
        return super().is_grouped or bool(self.clusters)

    @model_validator(mode="after")
    def _has_every_folder(self) -> Self:
        if not self.data_dir and not all(getattr(self, f"{kind}_dir") for kind in self.kinds):
            flags = ", ".join(f"--{kind}_dir" for kind in self.kinds)
            raise ValueError(f"give --data_dir, or all of {flags}")
        for names in ("fasta_dir", "fasta", "seqres"), ("clusters", "group_by", "group_column"):
            given = [f"--{name}" for name in names if getattr(self, name)]
            if len(given) > 1:
                raise ValueError(f"give only one of {' and '.join(given)}")
        if self.ss3_dir and not self.ss3:
            raise ValueError("give only one of --ss3_dir and --no-ss3")
        if self.contact_bins and not 0 <= self.contact_bins[0] <= self.contact_bins[1]:
            raise ValueError("--contact_bins: the first bin must not come after the last")
        return self
