"""A batch of rows, as every container gives it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from recordmill.formats.columns.arrow import as_arrow, nulls_of, plain
from recordmill.keys import Places

# What a column may mean beyond its type.
IMAGE = "image"
MASK = "mask"
CELLS = "cells"
"""Text from a table that has no types, so that it may stand for numbers."""
NAME = "name"
"""It says which row this is, as a FASTA id does. It is no part of the row's content."""
COMPLEX = ("complex64", "complex128")
"""Such a number's bytes, since Arrow has no type for it."""

_OUR_METADATA = b"recordmill"
_FAULTS = "\0faults"


def _hugging_face_features(path: str, feature: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each leaf of a schema's `features`, with its path."""
    if isinstance(feature, list):
        yield from _hugging_face_features(path, feature[0])
    elif "_type" not in feature:
        for name, inner in feature.items():
            yield from _hugging_face_features(f"{path}/{name}" if path else name, inner)
    elif "feature" in feature:
        yield from _hugging_face_features(path, feature["feature"])
    else:
        yield path, feature


@dataclass
class Rows:
    """A path names a column, or with slashes a field of its structs, as `answers/text` does."""

    columns: dict[str, Any]
    count: int
    faults: dict[int, str] = field(default_factory=dict)
    """By a row's place, why it is unusable: a clause with a full stop. Its values are any."""
    meanings: dict[str, str] = field(default_factory=dict)
    """By path."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """By the path of a column of whole numbers, what they stand for."""
    originals: list[Any] | None = None
    """The dicts that the columns were made from, if a user's function is to get those."""

    @classmethod
    def of_arrow(cls, table: Any) -> Self:
        """Takes a table or a record batch, with what pandas and Hugging Face say of its columns."""
        names = table.schema.names
        twice = [name for name in set(names) if names.count(name) > 1] if names else []
        if twice:
            raise ValueError(f"two columns are named '{min(twice)}'")
        columns = {name: plain(column) for name, column in zip(names, table.columns, strict=True)}
        rows, metadata = cls(columns, table.num_rows), table.schema.metadata or {}
        rows.meanings = {name: NAME for name in names if name.startswith("__index_level_")}
        described = json.loads(metadata.get(b"huggingface", "{}")).get("info", {})
        for path, feature in _hugging_face_features("", described.get("features") or {}):
            if feature["_type"] in ("Image", "Audio", "Video", "Pdf"):
                rows.meanings[f"{path}/path"] = NAME
                rows.meanings[f"{path}/bytes"] = IMAGE if feature["_type"] == "Image" else ""
            if feature["_type"] == "ClassLabel" and feature.get("names"):
                rows.class_names[path] = feature["names"]
        rows.faults = dict(rows._absent_files())
        if _OUR_METADATA in metadata:
            rows.meanings, rows.class_names = json.loads(metadata[_OUR_METADATA])
            faults = rows.columns.pop(_FAULTS).to_pylist()
            rows.faults = {place: fault for place, fault in enumerate(faults) if fault}
        return rows

    def _absent_files(self) -> Iterator[tuple[int, str]]:
        """Hugging Face may keep only an image's path. No table may make us read a file."""
        for path in (path for path in self.meanings if path.endswith("/bytes")):
            name = path.removesuffix("/bytes")
            data, files = self.at(path), self.at(f"{name}/path")
            if data is not None and files is not None:
                for at in np.flatnonzero(nulls_of(data) & ~nulls_of(files)).tolist():
                    yield at, f"its {name} is only the path {files[at].as_py()}, without the bytes."

    def to_arrow(self) -> Any:
        """Returns a table of which `of_arrow` makes the same rows."""
        faults = pa.array(list(map(self.faults.get, range(self.count))), pa.string())
        metadata = {_OUR_METADATA: json.dumps([self.meanings, self.class_names])}
        return pa.table(self.columns | {_FAULTS: faults}, metadata=metadata)

    def at(self, path: str) -> Any:
        """Returns None if there is no such column. Letter case counts only to tell two apart."""
        return _at(self.columns, path)

    def only(self, names: Iterable[str]) -> Self:
        return replace(self, columns={name: self.columns[name] for name in names})

    def taken(self, places: Places) -> Self:
        """`places` ascend. The result has no faults."""
        if len(places) == self.count:
            return replace(self, faults={})
        indices = as_arrow(places)
        columns = {name: column.take(indices) for name, column in self.columns.items()}
        originals = self.originals and [self.originals[at] for at in places.tolist()]
        return replace(self, columns=columns, count=len(places), faults={}, originals=originals)

    def sound_places(self) -> Places:
        return np.delete(np.arange(self.count), list(self.faults))


def _at(columns: Mapping[str, Any], path: str) -> Any:
    if path in columns:
        return columns[path]
    for name, column in columns.items():
        if name.casefold() == path.casefold():
            return column
        if path.startswith(f"{name}/") and pa.types.is_struct(column.type):
            fields = dict(zip(column.type.names, map(plain, column.flatten()), strict=True))
            return _at(fields, path.removeprefix(f"{name}/"))
    return None
