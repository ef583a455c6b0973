"""The proteins job's config, and the record that the ISSEC detector reads."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import AnyPath, JobConfig, Limit, Name, Shards, TextLimit, lower_case
from recordmill.schemas.example import MAX_RECORD_BYTES, Example, encode_example

KINDS = ("fasta", "ccmpred", "ss3", "pdb")
CHANNELS = 7
_NUMBERS = ("image/height", "image/width", "label/num_instances")
_BYTES = ("image/img_id", "image/encoded", "label/gt_boxes", "label/gt_masks", "label/encoded")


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
    return Protein.decode(payload)._asdict()


class ProteinsConfig(JobConfig, TextLimit):
    """Turn protein contact maps and structures into detection records."""

    job = "proteins"
    placing = JobConfig.placing | {"names"}

    data_dir: AnyPath | None = None
    """The folder that holds ccmpred/, ss3/, pdb/ and fasta/."""
    ccmpred_dir: AnyPath | None = None
    """The predicted contacts, NAME.ccmpred, if they are not under --data_dir."""
    ss3_dir: AnyPath | None = None
    """The predicted secondary structure, NAME.ss3, likewise."""
    pdb_dir: AnyPath | None = None
    """The structures, NAME.pdb or NAME.cif, likewise."""
    fasta_dir: AnyPath | None = None
    """The sequences, NAME.fasta, likewise."""
    names: AnyPath | None = None
    """A file of names such as 1jjhA or 1jjh_A, which end in the chain. Without it, all found."""
    output_dir: Annotated[
        AnyPath, Field(validation_alias=AliasChoices("output_dir", "dataset_dir"))
    ]
    """The files go into its records/ folder. --dataset_dir is the same."""
    prefix: Name = "new_train_ss3"
    """The files are PREFIX_K.tfrecord."""
    shards: Shards = "auto"
    """N shards in the order of the names, or with auto as many as the runner likes, through
    WriteToTFRecord."""
    compression: Annotated[Literal["none", "gzip"], BeforeValidator(lower_case)] = "none"
    """With gzip the names end in .gz, and the trainer must be told."""
    min_identity: Annotated[float, Field(ge=0, le=1)] = 0.8
    """Reject a structure if fewer of its residues than this share match the sequence."""
    max_residues: Limit = 10_000
    """Refuse a sequence or a chain that is longer than this."""
    max_record_mb: Annotated[Limit, Field(le=MAX_RECORD_BYTES // 10**6)] = MAX_RECORD_BYTES // 10**6
    """Refuse a record of more MB than this. Protobuf allows no more than the default."""

    def folder(self, kind: str) -> str:
        return str(getattr(self, f"{kind}_dir") or f"{str(self.data_dir).rstrip('/')}/{kind}")

    @model_validator(mode="after")
    def _has_every_folder(self) -> Self:
        if not self.data_dir and not all(getattr(self, f"{kind}_dir") for kind in KINDS):
            raise ValueError(
                "give --data_dir, or all of --ccmpred_dir, --ss3_dir, --pdb_dir and --fasta_dir"
            )
        return self
