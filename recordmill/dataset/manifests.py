"""The JSON files in `.recordmill/`. From format version 2 on, each holds its own checksum."""

import dataclasses
import json
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

from recordmill import storage
from recordmill.dataset.layout import Destination, file_manifest_path
from recordmill.errors import InputError, Reject
from recordmill.schemas.manifest import FORMAT_VERSION, FileManifest, Manifest, Stored

Kind = TypeVar("Kind", bound=Stored)
_REBUILD = "Delete it, then rebuild the dataset with --overwrite."


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def encode_stored(manifest: Stored) -> bytes:
    fields = json.loads(manifest.model_dump_json())
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode()


def read_stored(path: str, kind: type[Kind]) -> Kind | None:
    """Returns None if there is no such file."""
    try:
        fields = json.loads(storage.read_bytes(path))
        if fields["format_version"] > FORMAT_VERSION:
            raise InputError(path, "it was written by a newer recordmill.", "Upgrade to use it.")
        stated = fields.pop("checksum", None)
        if (stated, fields["format_version"]) != (None, 1) and stated != _checksum(fields):
            raise ValueError("wrong checksum")
        return kind.model_validate(fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(path, "it is damaged.", _REBUILD) from error


def read_manifest(destination: Destination) -> Manifest | None:
    return read_stored(destination.manifest_path, Manifest)


def read_file_manifest(output_path: str) -> FileManifest | None:
    """Returns None for a damaged one too, since it proves nothing."""
    try:
        return read_stored(file_manifest_path(output_path), FileManifest)
    except InputError:
        return None


def encode_rejects(rejects: Iterable[Reject]) -> bytes:
    return "".join(json.dumps(dataclasses.asdict(reject)) + "\n" for reject in rejects).encode()


def read_rejects(destination: Destination) -> list[Reject]:
    path = destination.rejects_path
    if not storage.stat(path):
        return []
    try:
        return [Reject(**json.loads(line)) for line in storage.read_bytes(path).splitlines()]
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(path, "it is damaged.", "Run the job again with --force.") from error
