"""Classes that the inputs' paths give."""

import unicodedata
from collections.abc import Iterable, Sequence

from recordmill.dataset.parent import Parent
from recordmill.errors import Reject
from recordmill.formats.class_names import class_order, refuse_lookalike_classes
from recordmill.inputs.input import Input
from recordmill.inputs.log import InputLog
from recordmill.inputs.samples import numbered_classes
from recordmill.inputs.splits.given import group_of, split_named
from recordmill.schemas.example import encode_example
from recordmill.schemas.rows import BY_FOLDER, LABEL, RowsConfig


def label_of(path: str, label_by: str) -> str | None:
    """A folder that is named for a split is no class."""
    if label_by.lower() == BY_FOLDER:
        folders = (folder for folder in reversed(path.split("/")[:-1]) if not split_named(folder))
        label = next(folders, None)
    else:
        label = group_of(path, label_by)
    return label and unicodedata.normalize("NFC", label.replace("\0", " ").strip())


def no_label(place: str, label_by: str) -> Reject:
    if label_by.lower() == BY_FOLDER:
        return Reject(place, "it lies in no folder of a class.", "Move it, or narrow --inputs.")
    return Reject(place, "--label_by finds nothing in its path.", "Widen the expression.")


def unlisted_label(place: str, label: str) -> Reject:
    return Reject(place, f"its class '{label}' is not among --classes.", "Add it there.")


def class_table(
    labels: Iterable[str], source: str, config: RowsConfig, parent: Parent
) -> list[str]:
    """`source` is the file or folder that has the labels."""
    names = sorted(set(labels), key=class_order)
    if not config.classes:
        refuse_lookalike_classes(names, config.stratify_column or "", config.literal_cells, source)
    return numbered_classes(names, parent.classes, config.classes)


def with_labels(
    inputs: Sequence[Input], folder: str, config: RowsConfig, parent: Parent, log: InputLog
) -> tuple[list[Input], list[str]]:
    """Returns those that have a class, and the classes in the order of their numbers."""
    label_by = str(config.label_by)
    labels = [label_of(each.name, label_by) for each in inputs]
    classes = class_table(filter(None, labels), folder, config, parent)
    extras = {name: encode_example({LABEL: [number]}) for number, name in enumerate(classes)}
    labelled = []
    for each, label in zip(inputs, labels, strict=True):
        if not label:
            log.reject(each.name, no_label(each.path, label_by))
        elif label not in extras:
            log.reject(each.name, unlisted_label(each.path, label))
        else:
            labelled.append(each._replace(label=label, extra=each.extra + extras[label]))
    return labelled, classes
