"""From what a reader is given to the files that it reads, and the decoder of their records."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from recordmill.engine.job import Decoder
from recordmill.errors import RecordmillError, some_of
from recordmill.reading.choice.features import needed_features, require_features
from recordmill.reading.conflicts import class_conflicts, refuse_first
from recordmill.reading.contents import Contents, job_of
from recordmill.reading.decoders import DescribedDecoder, PickingDecoder, decode_members
from recordmill.reading.described import described_features
from recordmill.reading.listed_files import ListedFiles
from recordmill.reading.opening import open_files
from recordmill.reading.splits import wanted_splits
from recordmill.reading.stored import StoredFile
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.description import Members
from recordmill.schemas.features import decode_features
from recordmill.schemas.reading import HeedsManifests

Decoding = Literal["schema", "generic", "schema or generic"] | Decoder | None
EITHER: Decoding = "schema or generic"


def _are_plain(members: Members, contents: Contents) -> bool:
    """Tells whether each is one value, that its job decodes as any other would."""
    forms = contents.stated_images
    return all(
        each.key
        and each.feature.shape == ()
        and not each.feature.is_sequence
        and (
            each.feature.dtype != "image"
            or (each.key in forms and set(forms[each.key].formats) <= {"PNG", "JPEG"})
        )
        for each in members.values()
    )


def _schema_decoder(
    contents: Contents, check_manifest: bool, wanted: Sequence[str] | None
) -> Decoder | None:
    """Returns the decoder that, by their manifests, suits all these files."""
    owners = [each.owner for each in contents.files if each.owner]
    if len(owners) < len(contents.files) and check_manifest:
        return None
    features = described_features(owners)
    if features:
        needed_features(wanted or (), features, contents.name)
        return DescribedDecoder(features, wanted)
    job = job_of(owners)
    if not (job and job.decode):
        return None
    declared = contents.declared if wanted else None
    if wanted and declared:
        require_features(wanted, declared, contents.name)
        members = {name: declared[name] for name in wanted}
        if _are_plain(members, contents):
            return functools.partial(decode_members, members)
    return PickingDecoder(job.decode, wanted)


def _decoder(
    decode: Decoding, contents: Contents, check_manifest: bool, wanted: Sequence[str] | None
) -> Decoder | None:
    if decode not in ("schema", "generic", EITHER):
        if wanted:
            raise ValueError("features cannot be picked from what a function decodes")
        return decode if callable(decode) else None
    found = None if decode == "generic" else _schema_decoder(contents, check_manifest, wanted)
    if decode == "schema" and not found:
        raise RecordmillError(
            f"{contents.files[0].path}: no manifest gives one schema for these files. Use "
            "decode='generic' or a function. If recordmill wrote them, copy the .recordmill folder "
            "along with them."
        )
    return found or (PickingDecoder(decode_features, wanted) if wanted else decode_features)


class Chosen(NamedTuple):
    files: list[StoredFile]
    listed_files: ListedFiles
    decode: Decoder | None
    notes: list[str]
    contents: Contents


def choose_files(
    paths: PathLike | Iterable[PathLike],
    split: str | None,
    folds: Iterable[int] | int | None,
    version: int | None,
    decode: Decoding,
    check_manifest: bool,
    features: Sequence[str] | None = None,
) -> Chosen:
    if decode not in (None, "schema", "generic", EITHER) and not callable(decode):
        raise ValueError("decode must be None, 'schema', 'generic' or a function")
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    opened = open_files(
        [str(absolute_path(path)) for path in named],
        check_manifest=check_manifest,
        is_a_list=not isinstance(paths, str | os.PathLike),
        version=version,
    )
    listed_files, wanted = opened.listed_files, wanted_splits(split, folds)
    limits = HeedsManifests(check_manifest=check_manifest)
    contents = Contents.of_opened(some_of(list(map(str, named))), opened, wanted, limits)
    if split or wanted:
        contents = contents.main()
    datasets = {output.destination.manifest_path for output in listed_files.outputs}
    if decode in ("schema", EITHER) and check_manifest and len(datasets) > 1:
        refuse_first(contents, class_conflicts(contents))
    decoder = _decoder(decode, contents, check_manifest, features)
    stored = [each.stored for each in contents.files]
    return Chosen(stored, listed_files, decoder, opened.found.notes, contents)
