"""Which records come from one source or group, so that new splits do not part them."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from recordmill.dataset.catalogue import CONVERTED, vouched_catalogue
from recordmill.errors import InputError
from recordmill.reading.contents import Contents
from recordmill.reading.keys import as_words
from recordmill.schemas.features import feature_values, parse_message
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.reading import NamesAKey

# The widest group first. A feature's name may start with a scope, as image/patient_id does.
_GROUPS = [
    re.compile(rf"(.*/)?{pattern}", re.I)
    for pattern in ("(patient|subject)(_?id|_?name)?", "(case|group)_?id")
]
_SOURCES = [
    re.compile(rf"(.*/)?{pattern}", re.I)
    for pattern in ("slide(_?id|_?name)?", "label_volume_name", "source(_?name)?")
]
# By these, patches are known that were exported or have lost their manifest.
_OF_A_PATCH = {"name", "origin", "spacing"}
_PICTURE = "image"
_LONGEST_NAME = 5000
_SPELLINGS: list[Callable[[str], str]] = [
    lambda name: name,
    posixpath.basename,
    lambda name: posixpath.splitext(name)[0],
    lambda name: posixpath.splitext(posixpath.basename(name))[0],
]


class Sources(BaseModel):
    """A repacked dataset's catalogue keeps this, for whoever splits it later."""

    key: str | None = None
    """The feature that names a record's source. None if each record stands alone."""
    key_pattern: str | None = None
    groups: dict[str, str] = {}
    """By source, its group, if the dataset was built with groups."""

    @property
    def naming(self) -> NamesAKey:
        return NamesAKey(key=self.key, key_pattern=self.key_pattern)


class _Listed(NamedTuple):
    name: str
    group: str
    has_several_records: bool


def _inputs(dataset: Contents) -> Iterator[_Listed]:
    """Yields nothing where no catalogue tells what the records were made from."""
    if dataset.is_a_copy:
        return
    has_levels = bool(dataset.job and dataset.job.main_files)
    for output in dataset.outputs:
        catalogue = vouched_catalogue(output)
        if catalogue is None:
            continue
        for row in catalogue.rows():
            if row.status != CONVERTED:
                continue
            own_file = catalogue.header.files[row.ranges[0][0]] if row.ranges else None
            if own_file and own_file.input:
                # Its records name the slide as its file does.
                yield _Listed(own_file.name, row.group, True)
                continue
            in_each_file = [records for _, _, records, *_ in row.ranges]
            records = max(in_each_file) if has_levels and in_each_file else row.records
            yield _Listed(row.name, row.group, records is None or records > 1)


def _first_features(dataset: Contents) -> Any:
    for file in dataset.files:
        try:
            for payload in file.payloads(dataset.config):
                return parse_message(payload)[0]
        except (InputError, OSError):
            # The first pass makes a reject of it.
            continue
        except ValueError:
            break
    return {}


def _single_values(features: Any) -> dict[str, str]:
    """Returns the features that hold one text or whole number."""
    arrays = {name: feature_values(features[name]) for name in sorted(features)}
    return {
        name: as_words(array.tolist()[0])
        for name, array in arrays.items()
        if len(array) == 1 and array.dtype.kind != "f" and len(str(array[0])) < _LONGEST_NAME
    }


def _named_like(patterns: list[re.Pattern[str]], values: Mapping[str, str]) -> Sources | None:
    keys = (key for pattern in patterns for key in values if pattern.fullmatch(key))
    return next((Sources(key=key) for key in keys), None)


def _by_input(inputs: list[_Listed], values: Mapping[str, str]) -> Sources | None:
    """Looks for the feature that holds the inputs' names."""
    is_grouped = any(each.group for each in inputs)
    for spelt in _SPELLINGS:
        pairs = {(spelt(each.name), each.group or each.name) for each in inputs}
        groups = dict(sorted(pairs))
        if is_grouped and len(groups) < len(pairs):
            continue
        for key in sorted(values, key=_is_a_name, reverse=True):
            if values[key] in groups and (_is_a_name(key) or not values[key].isdigit()):
                return Sources(key=key, groups=groups if is_grouped else {})
    return None


def _is_a_name(key: str) -> bool:
    """Any count could equal the name of a file such as 7.npy."""
    return bool(re.search("name|slide|source|file|img_id", key, re.I))


def _of_rows(manifests: list[Manifest], values: Mapping[str, str]) -> Sources | None:
    """The flags say which feature has a row's group or name, if the records have that."""
    settings = manifests[0].config
    has_several_records = any(
        counts["records"] > counts["inputs"]
        for each in manifests
        for counts in each.splits.values()
    )
    keys = settings["group_column"] or [settings["name_column"]]
    if settings["group_by"] or settings["group_column"] or has_several_records:
        is_known = not settings["group_by"] and len(keys) == 1 and keys[0] in values
        return Sources(key=keys[0]) if is_known else None
    return _named_like(_GROUPS, values) or Sources()


def _of_dataset(dataset: Contents) -> Sources | None:
    if "sources" in dataset.memo:
        stored = dataset.memo["sources"]
        return None if stored is None else Sources.model_validate(stored)
    inputs, features = list(_inputs(dataset)), _first_features(dataset)
    values = _single_values(features)
    manifests = [each.manifest for each in dataset.outputs if isinstance(each.manifest, Manifest)]
    if manifests and manifests[0].is_of_rows:
        return _of_rows(manifests, values)
    if any(each.group for each in inputs):
        return _by_input(inputs, values)
    group = _named_like(_GROUPS, values)
    if group:
        return group
    if any(each.has_several_records for each in inputs):
        return _by_input(inputs, values) or _named_like(_SOURCES, values)
    if not inputs and set(features) >= _OF_A_PATCH:
        return Sources(key="name")
    # One picture under two names must not be in two splits.
    has_a_picture = _PICTURE in dataset.stated_images
    return _named_like(_SOURCES, values) or Sources(key=_PICTURE if has_a_picture else None)


def find_sources(contents: Contents) -> Sources | None:
    """Returns None if some records belong together, but no feature is known to say which."""
    try:
        found = list(map(_of_dataset, contents.datasets()))
    except InputError:
        # A damaged catalogue hinders only new splits.
        return None
    known = [each for each in found if each]
    keyed = {(each.key, each.key_pattern) for each in known if each.key}
    if len(known) < len(found) or len(keyed) > 1:
        return None
    groups: dict[str, str] = {}
    for each in known:
        if any(groups.setdefault(name, group) != group for name, group in each.groups.items()):
            return None
    key, pattern = keyed.pop() if keyed else (None, None)
    return Sources(key=key, key_pattern=pattern, groups=groups)
