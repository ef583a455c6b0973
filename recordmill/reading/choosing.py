"""From what a reader is given to the files that it reads, and the decoder of their records."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from recordmill.dataset.outputs import Output
from recordmill.engine.job import Decoder
from recordmill.errors import RecordmillError, some_of
from recordmill.reading.contents import Contents, job_of
from recordmill.reading.described import decode_described, described_features
from recordmill.reading.discord import class_conflicts, refuse_first
from recordmill.reading.listed_files import ListedFiles
from recordmill.reading.opening import open_files
from recordmill.reading.splits import of_splits, wanted_splits
from recordmill.reading.stored import StoredFile
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.features import decode_features
from recordmill.schemas.reading import HeedsManifests

Decoding = Literal["schema", "generic"] | Decoder | None


def _schema_decoder(
    paths: Sequence[str], near: Mapping[str, Output], check_manifest: bool
) -> Decoder:
    """Returns the decoder that, by their manifests, suits all these files."""
    owners = {path: near[path] for path in paths if path in near}
    if len(owners) == len(set(paths)) or not check_manifest:
        features = described_features(owners.values())
        if features:
            return functools.partial(decode_described, features)
        job = job_of(owners.values())
        if job and job.decode:
            return job.decode
    raise RecordmillError(
        f"{paths[0]}: no manifest gives one schema for these files. Use decode='generic' or a "
        "function. If recordmill wrote them, copy the .recordmill folder along with them."
    )


class Chosen(NamedTuple):
    files: list[StoredFile]
    listed_files: ListedFiles
    decode: Decoder | None
    notes: list[str]


def choose_files(
    paths: PathLike | Iterable[PathLike],
    split: str | None,
    folds: Iterable[int] | int | None,
    version: int | None,
    decode: Decoding,
    check_manifest: bool,
) -> Chosen:
    if decode not in (None, "schema", "generic") and not callable(decode):
        raise ValueError("decode must be None, 'schema', 'generic' or a function")
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    opened = open_files(
        [str(absolute_path(path)) for path in named],
        check_manifest=check_manifest,
        is_a_list=not isinstance(paths, str | os.PathLike),
        version=version,
    )
    files, listed_files = opened.found.files, opened.listed_files
    wanted = wanted_splits(split, folds)
    if wanted is not None:
        files = of_splits(files, wanted, listed_files.owners)
    stored, shown = opened.stored(files), some_of(list(map(str, named)))
    if split or wanted:
        contents = Contents.of_stored(shown, stored, listed_files.owners, HeedsManifests())
        stored = [each.stored for each in contents.main().files]
    datasets = {output.destination.manifest_path for output in listed_files.outputs}
    if decode == "schema" and check_manifest and len(datasets) > 1:
        contents = Contents.of_stored(shown, stored, listed_files.owners, HeedsManifests())
        refuse_first(contents, class_conflicts(contents))
    if decode == "schema":
        names = [each.named.path for each in stored]
        decode = _schema_decoder(names, listed_files.owners, check_manifest)
    return Chosen(
        stored, listed_files, decode_features if decode == "generic" else decode, opened.found.notes
    )
