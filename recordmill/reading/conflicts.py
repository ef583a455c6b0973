"""Why the records of some files do not belong in one stream, as far as their manifests show."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recordmill.dataset.catalogue import vouched_catalogue
from recordmill.errors import RecordmillError
from recordmill.reading.contents import Contents
from recordmill.reading.listed_files import UNCHECKED
from recordmill.schemas.description import unnamed
from recordmill.schemas.manifest import Manifest

_MASK = "mask"
_BUILD_ALIKE = "Build both with the same classes"


def _name_conflicts(
    what: str, datasets: tuple[Contents, Contents], first: Sequence[str], second: Sequence[str]
) -> Iterator[str]:
    one, other = (each.folder for each in datasets)
    for number, names in enumerate(zip(first, second, strict=False)):
        if names[0] != names[1] and unnamed(number) not in names:
            yield (
                f"{what} {number} stands for {names[0]} in one dataset, {one}, and for {names[1]} "
                f"in {other}. {_BUILD_ALIKE}"
            )
    for name in sorted(set(first) & set(second)):
        if first.index(name) != second.index(name):
            yield (
                f"{name} is {what} {first.index(name)} in {one}, and {second.index(name)} in "
                f"{other}. {_BUILD_ALIKE}"
            )


def _changed_values(mapping: Mapping[str, Any]) -> dict[str, int]:
    """Returns `--class_ids`, or nothing if the masks' own values are their ids."""
    ids = mapping["class_ids"]
    if not isinstance(ids, dict) or all(key == f"{n}-{n}" for key, n in ids.items()):
        return {}
    return ids


def _ids_agree(first: Mapping[str, int], second: Mapping[str, int]) -> bool:
    if not (first and second):
        return first == second
    if any(second.get(value, number) != number for value, number in first.items()):
        return False
    from_one_value = {first[value] for value in first.keys() & second.keys()}
    return set(first.values()) & set(second.values()) <= from_one_value


def _mask_conflicts(one: Contents, other: Contents) -> Iterator[str]:
    first, second = one.mask_mapping, other.mask_mapping
    if not (first and second):
        return
    ignored = first["ignore_label"], second["ignore_label"]
    if None not in ignored and ignored[0] != ignored[1]:
        yield (
            f"--ignore_label is {ignored[0]} in {one.folder}, and {ignored[1]} in {other.folder}. "
            "Build both with the same"
        )
    # Names say what the ids mean, whichever colours the masks had.
    are_named = _MASK in one.value_names and _MASK in other.value_names
    if not are_named and not _ids_agree(_changed_values(first), _changed_values(second)):
        yield (
            f"the masks of {one.folder} and of {other.folder} got their class ids from different "
            "--class_ids. Build both with the same, or with --class_names to say what they mean"
        )


def merged_mask_mapping(mappings: Sequence[Mapping[str, Any] | None]) -> dict[str, Any] | None:
    """Returns what gave the masks of all these datasets their ids, or None if that is unknown."""
    known = [each for each in mappings if each]
    if len(known) < len(mappings):
        return None
    ids = {value: number for each in known for value, number in _changed_values(each).items()}
    ignored = (each["ignore_label"] for each in known if each["ignore_label"] is not None)
    return {"class_ids": ids or None, "ignore_label": next(ignored, None)}


def _distinct(datasets: Sequence[Contents]) -> list[Contents]:
    """Returns one for each set of class tables, so that few pairs are left to compare."""
    by_tables = {repr((e.value_names, e.classes, e.mask_mapping)): e for e in reversed(datasets)}
    return list(by_tables.values())[::-1]


def class_conflicts(contents: Contents, *, with_tables: bool = False) -> Iterator[str]:
    """`with_tables` is for a copy that keeps the class tables, so that all of them must agree."""
    datasets = contents.datasets()
    if len(datasets) < 2:
        return
    for one, other in itertools.combinations(_distinct(datasets), 2):
        pair = one, other
        for key in sorted(one.value_names.keys() & other.value_names.keys()):
            names = one.value_names[key], other.value_names[key]
            yield from _name_conflicts(f"'{key}'", pair, *names)
        yield from _mask_conflicts(one, other)
        if not with_tables:
            continue
        yield from _name_conflicts("class", pair, one.classes, other.classes)
        for key in sorted(one.value_names.keys() ^ other.value_names.keys()):
            yield (
                f"only one of {one.folder} and {other.folder} names the classes in '{key}'. "
                f"{_BUILD_ALIKE}"
            )


def _copies(contents: Contents) -> Iterator[str]:
    """Finds a repacked dataset that is read together with what it was made from."""
    paths = {file.path for file in contents.files}
    for dataset in contents.datasets():
        if not dataset.is_a_copy or len(dataset.files) == len(contents.files):
            continue
        catalogue = vouched_catalogue(dataset.outputs[0])
        for row in catalogue.rows() if catalogue else ():
            if row.name in paths:
                yield (
                    f"{dataset.files[0].path} was repacked from {row.name}, so records would come "
                    "twice. Name only one of them"
                )


def _odd_records(contents: Contents) -> Iterator[str]:
    paths = [file.path for file in contents.files]
    if contents.job and contents.job.main_files:
        main = list(contents.job.main_files(paths))
        if len(main) < len(paths):
            yield (
                "they hold records of several kinds or sizes. Name the files of one, such as "
                + main[0]
            )
    if any(each.is_described for each in contents.datasets()) and not contents.is_described:
        yield "no one description fits them all, since they come from different datasets"


def _odd_depths(contents: Contents) -> Iterator[str]:
    """A mask's ids mean the same in any type, but an image's values do not."""
    first: dict[str, tuple[tuple[str, ...], str]] = {}
    for dataset in contents.datasets():
        for key, form in dataset.stated_images.items():
            dtypes, folder = first.setdefault(key, (form.dtypes, dataset.folder))
            if key != _MASK and not set(dtypes) & set(form.dtypes):
                yield (
                    f"'{key}' is {dtypes[0]} in {folder}, and {form.dtypes[0]} in "
                    f"{dataset.folder}. Build both from images of one depth"
                )


def _conventions(dataset: Contents) -> dict[str, str]:
    """Returns what a dataset says of all its records, and no record says of itself."""
    manifest = dataset.outputs[0].manifest if dataset.outputs else None
    if not isinstance(manifest, Manifest):
        return {}
    tables = manifest.details.tables
    stated = {key: str(value) for row in tables.get("spacing", ()) for key, value in row.items()}
    channels = [str(row["name"]).casefold() for row in tables.get("channels", ()) if "name" in row]
    if channels:
        stated["order of channels"] = ", ".join(channels)
    return stated


def _odd_conventions(contents: Contents) -> Iterator[str]:
    first: dict[str, tuple[str, str]] = {}
    for dataset in contents.datasets():
        for what, own in _conventions(dataset).items():
            value, folder = first.setdefault(what, (own, dataset.folder))
            if own != value:
                yield (
                    f"the {what} is {value} in {folder}, and {own} in {dataset.folder}. Build them "
                    "as one dataset"
                )


def refuse_first(contents: Contents, reasons: Iterator[str]) -> None:
    if contents.config.check_manifest and (reason := next(reasons, "")):
        raise RecordmillError(f"{contents.name}: {reason}. To mix them anyway, {UNCHECKED}.")


def refuse_conflicts(contents: Contents, *, with_tables: bool = False) -> None:
    reasons = itertools.chain(
        _odd_records(contents),
        _odd_depths(contents),
        _odd_conventions(contents),
        class_conflicts(contents, with_tables=with_tables),
        _copies(contents),
    )
    refuse_first(contents, reasons)
