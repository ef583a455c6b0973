"""Rows without a converter: their columns are encoded as they are, a batch at a time."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.rows.planning import FOUND, Found
from recordmill.engine.rows.records import Converting
from recordmill.engine.run import Run
from recordmill.errors import InputError, RecordmillError, Reject, UsageError, some_of
from recordmill.formats.columns.arrow import Pieces
from recordmill.formats.columns.rows import IMAGE, MASK, Rows
from recordmill.formats.images import encode_png
from recordmill.formats.images.encoded import EncodedImage
from recordmill.formats.tfrecord.by_column import Values, frames_by_column
from recordmill.formats.tfrecord.framing import OVERHEAD, Frames
from recordmill.inputs.input import Input
from recordmill.jobs.build.features import check_names
from recordmill.jobs.build.images import ImageStore, check_palettes
from recordmill.jobs.build.rows.features import NULL_SUFFIX, Layout, Stored, feature_name, layout_of
from recordmill.keys import Places
from recordmill.schemas.build import BuildConfig
from recordmill.schemas.description import CLASS_ID_SUFFIX, Feature, feature_rows
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.rows import LABEL

_ENTRY_BYTES = 10


def _class_feature(config: BuildConfig, features: Mapping[str, Feature]) -> str | None:
    """Returns the name of the feature that holds each row's class number, if there is one."""
    if config.label_by:
        return LABEL
    for name in (*features, *config.keep_columns):
        is_text = name not in features or features[name].dtype == "text"
        if is_text and name.casefold() == (config.stratify_column or "").casefold():
            return name + CLASS_ID_SUFFIX
    return None


def _described(layout: Layout) -> dict[str, Feature]:
    features: dict[str, Feature] = {}
    for name, values, *_ in layout.features_of(Rows({}, 0)):
        if not name or name in features:
            raise RecordmillError(
                f"Two of the rows' columns would both be the feature '{name}'. Rename one, or "
                "leave it out with --columns."
            )
        features[name] = values.feature
    for name, declared in layout.declared.items():
        if declared.shape != () and not declared.admits(features[name].shape):
            raise UsageError(
                f"--features: the column '{name}' is {features[name]}, not {declared}."
            )
    return features


def arrange_columns(plan: Plan[BuildConfig], stats: Stats) -> None:
    found: Found = stats[FOUND]
    config = plan.config
    plan.context = layout = layout_of(found.types, config.features or {}, config.mask_columns)
    features = _described(layout)
    if not features:
        raise RecordmillError("The rows have no column. Nothing was written.", code="bad_input")
    with_nulls = [name.removesuffix(NULL_SUFFIX) for name in features if name.endswith(NULL_SUFFIX)]
    if with_nulls:
        plan.result.notes.append(
            f"There are nulls in {some_of(with_nulls, 10)}. A record holds NaN, 0 or nothing in "
            f"their place, and NAME{NULL_SUFFIX} says where they are."
        )
    leaves = found.types.leaves()
    plan.value_names = {
        feature_name(*each): each[1].class_names for each in leaves if each[1].class_names
    }
    class_feature = _class_feature(config, features)
    if class_feature in features:
        raise UsageError(f"The rows have a column '{class_feature}'. Leave it out with --columns.")
    features |= {
        name: Feature.of("text", ()) for name in config.keep_columns if name not in features
    }
    if class_feature:
        features[class_feature] = Feature.of("int64", ())
        plan.value_names[class_feature] = list(plan.classes)
    check_names(features)
    plan.features = features
    # An outer length is no part of a record's bytes, so a longer list converts no other row again.
    described = (
        (name, e.dtype, e.unit, e.shape and (len(e.shape), e.shape[1:]))
        for name, e in features.items()
    )
    plan.conditions = repr(sorted(described))
    plan.result.tables["features"] = feature_rows(features)
    record_bytes = found.row_bytes + OVERHEAD + sum(len(name) + _ENTRY_BYTES for name in features)
    size = round(len(found.places) * record_bytes)
    plan.estimate = Estimate(len(found.places), size, size)


@functools.cache
def _no_image() -> bytes:
    """Stands in for a null, since a reader decodes every record's image."""
    return encode_png(np.zeros((1, 1, 3), np.uint8))


def _row_as_a_record(stored: list[Stored], at: int) -> dict[str, Any]:
    """Returns as much of it as tells whether an image with an EXIF turn is to be turned."""
    record: dict[str, Any] = {}
    for name, (feature, items, starts, shapes), leaf, _ in stored:
        if leaf and not isinstance(items, Pieces):
            own = items[starts[at] : starts[at + 1]]
            record[name] = own if shapes is None else own.reshape(shapes[at])
        elif leaf and isinstance(items, Pieces) and feature.dtype == IMAGE:
            record[name] = [
                EncodedImage(items.item(e)) for e in range(*starts[at : at + 2]) if items.item(e)
            ]
    return record


def _store_images(
    stored: list[Stored], batch: Converting, layout: Layout, config: BuildConfig
) -> list[Stored]:
    """Checks each row's images, and returns the features with the bytes that are to be stored."""
    images = [each for each in stored if each.values.feature.dtype == IMAGE]
    files: dict[str, list[bytes]] = {each.name: [] for each in images}
    for at in range(batch.picked.rows.count):
        place, entry = batch.picked.place(at), Entry()
        store = ImageStore(Input(place, place=place), config, entry)
        store.record = functools.partial(_row_as_a_record, stored, at)
        for name, (_, items, starts, _), leaf, is_null in images:
            assert isinstance(items, Pieces)
            assert leaf
            assert is_null is not None
            # A palette may hold class ids only where there is another image that they are of.
            is_mask = False if len(images) == 1 or name in layout.declared else None
            for slot in range(starts[at], starts[at + 1]):
                data = _no_image() if is_null[slot] else items.item(slot)
                try:
                    files[name].append(
                        store.stored(
                            name, EncodedImage(data, is_mask=leaf.meaning == MASK or is_mask)
                        )
                    )
                except InputError as error:
                    files[name].append(b"")
                    reason = error.reject.reason
                    reason = f"its {name}: {reason}" if name not in reason else reason
                    batch.reject(at, Reject(place, reason, error.reject.remedy))
        entry.stats = {"colours": store.colours} if store.colours else None
        batch.enter(at, entry)
    return [
        each._replace(values=each.values._replace(items=Pieces.of_list(files[each.name])))
        if each.name in files
        else each
        for each in stored
    ]


def encode_rows(batch: Converting, run: Run) -> Iterator[tuple[Places, Frames]]:
    plan, rows = run.plan, replace(batch.picked.rows, faults={})
    stored = list(plan.context.features_of(rows))
    for at, fault in rows.faults.items():
        batch.reject(at, Reject("", fault, "Mend the row, or declare its type with --features."))
    if any(each.values.feature.dtype == IMAGE for each in stored):
        stored = _store_images(stored, batch, plan.context, plan.config)
    else:
        batch.enter(slice(None), Entry())
    features, starts = {each.name: each.values for each in stored}, np.arange(rows.count + 1)
    for name, feature in (plan.features or {}).items():
        if name not in features:
            is_text = feature.dtype == "text"
            items = Pieces.of(batch.picked.source.text(name)) if is_text else batch.classes
            features[name] = Values(feature, items, starts)
    frames = frames_by_column(features)
    for at in np.flatnonzero(frames.sizes > MAX_RECORD_BYTES).tolist():
        batch.reject(at, Reject("", "it is more than a record holds.", "Cut it into pieces."))
    are_sound = batch.are_sound
    if are_sound.any():
        yield np.flatnonzero(are_sound), frames if are_sound.all() else frames.picked(are_sound)


def review_columns(plan: Plan[BuildConfig], run: Run, total: Result) -> None:
    with_palettes = (each for each in total.entries.items() if each[1].stats)
    check_palettes((name, entry.stats["colours"]) for name, entry in with_palettes)
