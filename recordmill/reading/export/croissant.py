"""A description in MLCommons' Croissant format, version 1.0."""

import glob
import hashlib
import json
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from recordmill import storage
from recordmill.dataset.outputs import protect_datasets
from recordmill.errors import InputError
from recordmill.reading.export.source import MARK, Exported, Source
from recordmill.schemas.description import Member
from recordmill.schemas.reading import ExportConfig

_NAME = "croissant.json"
_CROISSANT = "http://mlcommons.org/croissant/"
_TERMS = """citeAs column equivalentProperty extract field fileObject fileProperty fileSet format
includes isLiveDataset jsonPath key md5 parentField path recordSet references regex repeated replace
samplingRate separator source subField transform"""
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": _CROISSANT,
    "rai": f"{_CROISSANT}RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: {"@id": f"cr:{term}", "@type": "@json"} for term in ("data", "examples")},
    **{term: f"cr:{term}" for term in _TERMS.split()},
}
_FLAGS = {
    "license": "--license",
    "url": "--url",
    "creator": "--creator or --creator_organization",
    "datePublished": "--date_published",
}
_MEDIA_TYPE = "application/x-tfrecord"
_TYPES = {"image": "sc:ImageObject", "text": "sc:Text", "bytes": "sc:Text", "bool": "sc:Boolean"}
_STORAGE = {"raw": "one value of little-endian bytes, in C order", "bytes_list": "a bytes_list"}


def _node(kind: str, name: str, *scope: str, **more: Any) -> dict[str, Any]:
    identifier = "/".join([*scope, urllib.parse.quote(name, safe="")])
    return {"@type": kind, "@id": identifier, "name": identifier, **more}


def _address(path: str, folder: str) -> str:
    if storage.is_url(path) or storage.is_url(folder):
        return path.removeprefix(storage.join(folder, ""))
    return os.path.relpath(path, folder).replace(os.sep, "/")


def _file(path: str, size: int, is_gzip: bool, folder: str) -> dict[str, Any]:
    with storage.open_file(path) as file:
        digest = hashlib.sha256()
        while piece := file.read(1 << 20):
            digest.update(piece)
    address = _address(path, folder)
    return _node(
        "cr:FileObject",
        address,
        "files",
        contentUrl=address,
        contentSize=f"{size} B",
        encodingFormat=_MEDIA_TYPE + ("+gzip" if is_gzip else ""),
        sha256=digest.hexdigest(),
    )


def _table(name: str, rows: Sequence[dict[str, Any]], **more: Any) -> dict[str, Any]:
    table = _node("cr:RecordSet", name, **more)
    types = {key: "sc:Text" if isinstance(e, str) else "sc:Integer" for key, e in rows[0].items()}
    fields = [_node("cr:Field", key, table["@id"], dataType=kind) for key, kind in types.items()]
    data = [{f"{table['@id']}/{key}": value for key, value in row.items()} for row in rows]
    return table | {"key": {"@id": fields[0]["@id"]}, "field": fields, "data": data}


def _field(key: str, member: Member, split: str, classes: str | None) -> dict[str, Any]:
    feature, form = member.feature, member.image
    description = f"{feature}, stored as {_STORAGE.get(feature.stored, feature.stored)}."
    if form:
        sizes = ",".join(str(each or "?") for each in form.shape or ())
        description = f"{' or '.join(form.formats)} of {' or '.join(form.dtypes)}[{sizes}]."
    is_one = feature.shape == () and not feature.is_sequence
    return _node(
        "cr:Field",
        key,
        split,
        description=description if member.key else "The whole record.",
        dataType=_TYPES.get(feature.dtype, "sc:Integer" if "int" in feature.dtype else "sc:Float"),
        source={"fileSet": {"@id": f"{split}-files"}, "extract": {"column": key}},
        **({} if is_one else {"repeated": True}),
        **({"references": {"field": {"@id": f"{classes}/id"}}} if classes and not form else {}),
    )


def _class_tables(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, own in (source.value_names or {"label": source.contents.classes}).items():
        rows = [{"id": at, "name": name} for at, name in enumerate(own)]
        if rows:
            yield key, _table(f"{key}-classes", rows, dataType="sc:Enumeration")


def _publication(config: ExportConfig) -> dict[str, Any]:
    """Returns the required properties that no dataset knows of itself. Some may be empty."""
    people = [{"@type": "sc:Person", "name": name} for name in config.creator]
    bodies = [{"@type": "sc:Organization", "name": name} for name in config.creator_organization]
    return {
        "license": config.license,
        "url": config.url,
        "creator": [*people, *bodies],
        "datePublished": config.date_published,
    }


def _summary(source: Source, done: Exported) -> str:
    """A description is required, so without the user's it says what is there."""
    counts = ", ".join(f"{count:,} in {split}" for split, count in done.splits.items())
    return f"TFRecords with the features {', '.join(source.members)}: {counts}.\n\n{MARK}"


def export_croissant(source: Source, config: ExportConfig) -> Exported:
    folder = config.output_dir or source.folder
    path = storage.join(folder, _NAME)
    if (
        storage.stat(path)
        and not config.overwrite
        and MARK.encode() not in storage.read_bytes(path)
    ):
        raise InputError(
            path, "it exists, and is no export of ours.", "Move it, or pass --overwrite."
        )
    protect_datasets(path)
    done, distribution, record_sets = Exported(path, {}), list[Any](), list[Any]()
    classes = dict(_class_tables(source))
    for split, files in source.splits():
        done.splits[split] = sum(count.records for _, count in files)
        objects = [_file(file.path, file.size, count.is_gzip, folder) for file, count in files]
        includes = [glob.escape(each["contentUrl"]) for each in objects]
        kind = objects[0]["encodingFormat"]
        distribution += (
            *objects,
            _node("cr:FileSet", f"{split}-files", encodingFormat=kind, includes=includes),
        )
        fields = [
            _field(key, each, split, classes[key]["@id"] if key in classes else None)
            for key, each in source.members.items()
        ]
        about = f"{done.splits[split]:,} records."
        record_sets.append(_node("cr:RecordSet", split, description=about, field=fields))
    rows = [{"name": split, "records": count} for split, count in done.splits.items()]
    given = _publication(config)
    manifest = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": f"{_CROISSANT}1.0",
        "name": source.name,
        "description": source.description if config.description else _summary(source, done),
        **{name: value for name, value in given.items() if value},
        "distribution": distribution,
        "recordSet": [_table("splits", rows, dataType="cr:Split"), *classes.values(), *record_sets],
    }
    storage.write_bytes(path, json.dumps(manifest, indent=1).encode() + b"\n", durable=True)
    missing = [f"{name} ({_FLAGS[name]})" for name, value in given.items() if not value]
    if missing:
        done.notes.append(
            f"Croissant 1.0 requires what only you can say: {', '.join(missing)}. Export again "
            "with those before you publish it."
        )
    return done
