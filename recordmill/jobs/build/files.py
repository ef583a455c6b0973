"""Files without a converter: each is stored as an image, as arrays, as text or as its bytes."""

import math
import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from recordmill import storage
from recordmill.batches import spaced
from recordmill.errors import InputError, Reject, UsageError
from recordmill.formats import arrays, images
from recordmill.formats.arrays import Limits, hdf5, open_stored
from recordmill.formats.containers import kind_of
from recordmill.formats.files import NPY_ERRORS
from recordmill.formats.images.encoded import EncodedImage
from recordmill.formats.tfrecord.scan import check_expansion
from recordmill.inputs.input import Input
from recordmill.inputs.log import InputLog
from recordmill.jobs.build.samples import Sample
from recordmill.schemas.build import BuildConfig
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.volumes import Volume

IMAGE, ARRAY, TEXT, BYTES = "image", "array", "text", "bytes"
_IN_WORDS = {IMAGE: "an image", ARRAY: "an array", TEXT: "text", BYTES: "of another kind"}
_TEXT_SUFFIXES = (
    *(".txt", ".text", ".md", ".rst", ".tex", ".html", ".htm", ".xml", ".json", ".yaml", ".yml"),
    *(".csv", ".tsv", ".jsonl", ".fasta", ".fa", ".fastq", ".fq", ".smi", ".pdb", ".cif"),
)
_TIFF_SUFFIXES = (".tif", ".tiff")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_PEEKED_TIFFS = 5
_MOST_PNG_BITS, _MOST_PNG_CHANNELS = 16, 4


def _are_plain_images(tiffs: Sequence[Input], config: BuildConfig) -> bool:
    """Stacks, floats and many channels are arrays."""
    for each in spaced(tiffs, _PEEKED_TIFFS):
        try:
            picture = images.peek_picture(each.path, config.max_pixels)
        except InputError as error:
            if "stack" in error.reject.reason:
                return False
            continue
        is_deep = picture.number_kind != "u" or picture.bits > _MOST_PNG_BITS
        if is_deep or picture.bands > _MOST_PNG_CHANNELS:
            return False
    return True


def _kind_of(name: str, are_tiffs_images: bool) -> str:
    if name.endswith(images.SUFFIXES) and (are_tiffs_images or not name.endswith(_TIFF_SUFFIXES)):
        return IMAGE
    if name.endswith((*arrays.SUFFIXES, ".npz")):
        return ARRAY
    return TEXT if name.endswith(_TEXT_SUFFIXES) else BYTES


def of_one_kind(
    listed: Sequence[Input], config: BuildConfig, log: InputLog
) -> tuple[list[Input], str]:
    """Returns the inputs of the kind that most are, and that kind. All records must be alike."""
    inputs = [each for each in listed if storage.split(each.path)[1].lower() not in _SYSTEM_FILES]
    if (config.features or {}).keys() - {IMAGE, ARRAY, TEXT, BYTES} or len(
        config.features or ()
    ) > 1:
        raise UsageError(
            "Without --convert or --rows, --features names the one feature that holds each file: "
            "image=image, text=text, bytes=bytes, or such as array=float32[?]."
        )
    if config.features:
        return inputs, min(config.features)
    tiffs = [each for each in inputs if each.name.lower().endswith(_TIFF_SUFFIXES)]
    are_tiffs_images = _are_plain_images(tiffs, config)
    kinds = [_kind_of(each.name.lower(), are_tiffs_images) for each in inputs]
    ((kind, count),) = Counter(kinds).most_common(1) or [(BYTES, 0)]
    tables = [each.name for each in inputs[:100] if kind_of(each.path) and kind != IMAGE]
    if tables and (kind != ARRAY or len(inputs) == 1):
        log.notes.append(
            f"Each file is one record. For one of each row of {tables[0]}, pass --rows."
        )
    if inputs and 2 * count <= len(inputs):
        log.notes.append("The files are of several kinds, so each is stored as its bytes.")
        return inputs, BYTES
    remedy = "Narrow --inputs, or store all files as they are with --features bytes=bytes."
    for each, own in zip(inputs, kinds, strict=True):
        if own != kind:
            reason = f"it is {_IN_WORDS[own]}, and most inputs are {_IN_WORDS[kind]} each."
            log.reject(each.name, Reject(each.path, reason, remedy))
    return [each for each, own in zip(inputs, kinds, strict=True) if own == kind], kind


def _whole(path: str, name: str, config: BuildConfig) -> Any:
    """Returns the array with its axes as they are stored."""
    limits = Limits(max_pixels=config.max_pixels)
    stored = open_stored(
        Volume(path=path, dataset=name), limits, as_labels=bool(config.mask_columns)
    )
    stored.check()
    if math.prod(stored.shape) * stored.dtype.itemsize > MAX_RECORD_BYTES:
        reason = f"its array of shape {stored.shape} is more than a record holds."
        raise InputError(path, reason, "Cut it with 'recordmill patches', or pass --rows.")
    return stored.read(tuple(slice(0, size) for size in stored.shape))


def _arrays(sample: Sample, config: BuildConfig) -> dict[str, Any]:
    path, name = sample.path, sample.name.lower()
    try:
        if name.endswith(".npy"):
            return {ARRAY: np.load(path, mmap_mode="r", allow_pickle=False)}
        if name.endswith(".npz"):
            with np.load(path, allow_pickle=False) as archive:
                size = sum(member.file_size for member in archive.zip.infolist())
                check_expansion(path, size, os.path.getsize(path), config.max_expansion)
                return dict(archive)
    except (*NPY_ERRORS, zipfile.BadZipFile) as error:
        reason = f"it is cut off, damaged or pickled ({str(error)[:200].rstrip('.')})."
        raise InputError(path, reason, "Save it again, as numbers or text.") from error
    if not name.endswith(arrays.HDF5_SUFFIXES):
        return {ARRAY: _whole(path, "", config)}
    values = {}
    with hdf5.open_hdf5(path) as file:
        for own in hdf5.list_datasets(file):
            if h5py.check_string_dtype(file[own].dtype):
                values[own] = file[own].asstr()[()]
            elif file[own].shape and file[own].size:
                values[own] = _whole(path, own, config)
            else:
                values[own] = file[own][()]
    return values


def store_file(kind: str, sample: Sample, config: BuildConfig) -> dict[str, Any]:
    if kind == ARRAY:
        return {"name": sample.name} | _arrays(sample, config)
    if os.path.isdir(sample.path):
        reason = "it is a folder, and only a converter can tell what that holds."
        raise InputError(sample.path, reason, "Give --convert, or name the files within it.")
    value: Any = sample.read_bytes()
    if kind == IMAGE:
        value = EncodedImage(value, is_mask=IMAGE in config.mask_columns)
    if kind == TEXT:
        try:
            value = value.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            remedy = "Save it as UTF-8, or pass --features bytes=bytes."
            raise InputError(sample.path, "it is not UTF-8 text.", remedy) from error
    return {"name": sample.name, kind: value}
