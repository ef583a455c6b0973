"""Where the last run put each source, so that an update moves none."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from recordmill import storage
from recordmill.dataset.catalogue import vouched_catalogue
from recordmill.dataset.layout import Destination
from recordmill.dataset.outputs import Output, read_output
from recordmill.dataset.versions import stored_numbers
from recordmill.errors import InputError, RecordmillError, UsageError
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.jobs.repack import groups
from recordmill.jobs.repack.groups import DRAW_ANEW, Placement, by_chance, group_numbers
from recordmill.jobs.repack.sources import Sources
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.reading import NamesAKey
from recordmill.schemas.repack import NO_KEY, RepackConfig

_ROW = np.dtype([("number", "<u8"), ("series", "u1")])
_DRAWING_FLAGS = ("train_size", "validation_size", "folds", "seed")


def _encode_table(table: Mapping[int, int]) -> str:
    return base64.b64encode(np.array(sorted(table.items()), _ROW).tobytes()).decode()


def _decode_table(text: str) -> dict[int, int]:
    return dict(np.frombuffer(base64.b64decode(text), _ROW).tolist())


def encode_placement(placement: Placement, naming: NamesAKey) -> dict[str, Any]:
    """For the catalogue's memo. A source takes 12 characters."""
    return {
        "naming": naming.model_dump(),
        "sources": _encode_table(placement.sources),
        "groups": _encode_table(placement.groups),
        "has_unlisted": placement.has_unlisted,
    }


def memo_of(output: Output) -> dict[str, Any]:
    """It is empty if the catalogue is damaged, and then the records are asked."""
    try:
        catalogue = vouched_catalogue(output)
    except InputError:
        return {}
    return catalogue.header.memo if catalogue else {}


def _manifest(output: Output) -> Manifest | None:
    manifest = output.manifest
    return manifest if isinstance(manifest, Manifest) and manifest.job == "repack" else None


def _naming_of(output: Output, manifest: Manifest) -> NamesAKey | None:
    """Returns None if the key was found and not given, and nothing tells which it was."""
    memo = memo_of(output)
    given = manifest.config if manifest.config.get("key") else None
    stored = memo.get("placement", {}).get("naming") or given or memo.get("sources")
    if not stored:
        return None
    if stored["key"] == NO_KEY:
        return NamesAKey()
    return NamesAKey(key=stored["key"], key_pattern=stored["key_pattern"])


def _in_words(naming: NamesAKey) -> str:
    pattern = f" --key_pattern '{naming.key_pattern}'" if naming.key_pattern else ""
    return f"--key {naming.key or NO_KEY}{pattern}"


def _as_given(value: object) -> str:
    return "none" if value is None else str(value)


def _drew_splits(manifest: Manifest) -> bool:
    return bool(manifest.config["train_size"] < 1 or manifest.config.get("folds"))


def _differences(
    output: Output, manifest: Manifest, naming: NamesAKey, config: RepackConfig
) -> Iterator[str]:
    for flag in _DRAWING_FLAGS:
        before, now = manifest.config.get(flag), getattr(config, flag)
        if before != now:
            yield f"--{flag} {_as_given(before)}, and this run has {_as_given(now)}"
    earlier = _naming_of(output, manifest)
    if earlier and earlier != naming:
        yield f"{_in_words(earlier)}, and this run has {_in_words(naming)}"


def refuse_other_splits(place: Destination, naming: NamesAKey, config: RepackConfig) -> None:
    output = read_output(place.folder, place.name)
    manifest = _manifest(output)
    if config.split_mode == "exact" or manifest is None:
        return
    name = place.path(place.name)
    if _drew_splits(manifest):
        difference = next(_differences(output, manifest, naming, config), None)
        if difference:
            raise UsageError(f"{name} was split with {difference}. Give the same. {DRAW_ANEW}")
    elif config.splits and len(manifest.splits) > 1:
        raise UsageError(
            f"{name} has the splits of its inputs, which new ones would replace. {DRAW_ANEW}"
        )


def _numbers_in(
    output: Output, naming: NamesAKey, config: RepackConfig
) -> Iterator[tuple[int, list[int]]]:
    """Yields the sources of its records, batch by batch, each with its series."""
    for path, file in output.files.items():
        series = config.splits.index(file.name.partition("-")[0])
        records = 0
        with blaming(path), storage.open_file(output.stored_path(path)) as stored:
            for _, frames in Scanner(path, stored, config):
                yield series, group_numbers(frames, naming, config.seed, path, records).tolist()
                records += len(frames.ends)
        if records != file.records:
            reason = f"it has {records:,} of its {file.records:,} records."
            raise InputError(path, reason, "Restore it.")


def _from_records(output: Output, sources: Sources, config: RepackConfig) -> Placement:
    """Of many sources, it holds only those that are not where their numbers would put them."""
    placement = Placement()
    for series, numbers in _numbers_in(output, sources.naming, config):
        for number, natural in zip(numbers, by_chance(numbers, config), strict=True):
            earlier = placement.sources.get(number, series)
            has_no_pattern = placement.has_unlisted and len(placement.sources) > groups.MOST_GROUPS
            if earlier != series or has_no_pattern:
                raise RecordmillError(
                    f"{config.output}: its splits were not drawn by {_in_words(sources.naming)}, "
                    f"so they cannot be kept. Give the --key that it was split by. {DRAW_ANEW}",
                    code="split_conflict",
                )
            if series != natural or not placement.has_unlisted:
                placement.sources[number] = series
        is_too_long = len(placement.sources) > groups.MOST_GROUPS
        if is_too_long and not (placement.has_unlisted or sources.groups):
            listed = zip(
                placement.sources.items(), by_chance(list(placement.sources), config), strict=True
            )
            others = {number: own for (number, own), natural in listed if own != natural}
            placement = Placement(others, has_unlisted=True)
    return placement


def _placement_of(output: Output, sources: Sources, config: RepackConfig) -> Placement:
    stored = memo_of(output).get("placement")
    if stored:
        tables = _decode_table(stored["sources"]), _decode_table(stored["groups"])
        return Placement(*tables, stored["has_unlisted"])
    try:
        return _from_records(output, sources, config)
    except InputError as error:
        raise RecordmillError(
            f"{error.reject.path}: {error.reject.reason} Only the last run's records tell its "
            f"splits, so they cannot be kept. Restore the file. {DRAW_ANEW}",
            code="damaged_output",
        ) from error


def _before_checkouts(place: Destination, current: Manifest) -> Iterator[Output]:
    """Yields the versions that a checkout has set aside, whose sources may come back."""
    is_a_checkout = current.restores is not None
    for number in reversed(stored_numbers(place)):
        if is_a_checkout and number < current.dataset_version:
            output = read_output(place.folder, place.name, number)
            manifest = _manifest(output)
            is_a_checkout = bool(manifest and manifest.restores)
            yield output


def last_placement(place: Destination, sources: Sources, config: RepackConfig) -> Placement:
    """It is empty if the splits are to be drawn anew, or if there were none."""
    output = read_output(place.folder, place.name)
    manifest = _manifest(output)
    if config.split_mode == "exact" or manifest is None or not _drew_splits(manifest):
        return Placement()
    refuse_other_splits(place, sources.naming, config)
    placement = _placement_of(output, sources, config)
    for later in _before_checkouts(place, manifest):
        theirs = _manifest(later)
        if (
            placement.has_unlisted
            or not theirs
            or any(_differences(later, theirs, sources.naming, config))
        ):
            continue
        aside = _placement_of(later, sources, config)
        placement = Placement(
            aside.sources | placement.sources, aside.groups | placement.groups, aside.has_unlisted
        )
    return placement
