"""The classes of the annotations: renamed, merged, dropped, and numbered for good."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from recordmill.dataset.parent import Parent
from recordmill.errors import InputError, UsageError, did_you_mean, some_of
from recordmill.formats.class_names import class_name, class_order
from recordmill.schemas.annotations import AnnotationFlags
from recordmill.schemas.description import unnamed
from recordmill.schemas.pairs import MOST_CLASS_ID

BACKGROUND = "background"
_MEMO = "class numbers"


@dataclass(frozen=True)
class Classes:
    names: Mapping[str, str]
    """By the annotations' label. A class that is dropped has no name."""
    numbers: Mapping[str, int]
    """By name, in their order."""
    retired: Mapping[str, int]
    """Those of earlier versions, whose numbers no other class gets."""

    @property
    def memo(self) -> dict[str, dict[str, int]]:
        return {_MEMO: {**self.retired, **self.numbers}}

    @property
    def by_number(self) -> dict[int, str]:
        return {0: BACKGROUND} | {number: name for name, number in self.numbers.items()}

    @property
    def value_names(self) -> list[str]:
        names = self.by_number
        return [names.get(number, unnamed(number)) for number in range(max(names) + 1)]


def _refuse_lookalikes(names: Collection[str], place: str) -> None:
    by_spelling = defaultdict(list)
    for name in sorted(names):
        by_spelling["".join(name.casefold().split())].append(name)
    alike = [each for each in by_spelling.values() if len(each) > 1]
    if alike:
        spellings = some_of([" and ".join(f"'{name}'" for name in each) for each in alike], 10)
        merges = ",".join(f"{name}={each[-1]}" for each in alike[:10] for name in each[:-1])
        remedy = (
            f"Merge them with --rename_classes '{merges}'. If they differ, list all in "
            "--object_classes."
        )
        raise InputError(place, f"some classes differ only in case or spaces: {spellings}.", remedy)


def _names(labels: Collection[str], config: AnnotationFlags) -> dict[str, str]:
    renamed = config.rename_classes or {}
    names = {label: class_name(label, str(config.annotations)) for label in labels}
    known = {*names.values(), *renamed.values()}
    for flag, given in ("rename_classes", renamed), ("drop_classes", config.drop_classes):
        for name in given:
            # A class may well vanish from the annotations, so only a near miss is an error.
            hint = "" if name in known else did_you_mean(name, sorted(known - {*renamed.values()}))
            if hint:
                raise UsageError(f"--{flag}: the annotations have no class '{name}'.{hint}")
    dropped = set(config.drop_classes)
    return {
        label: "" if dropped & {name, renamed.get(name)} else renamed.get(name, name)
        for label, name in names.items()
    }


def _numbered(
    names: Mapping[str, str], declared: Mapping[str, int], earlier: Mapping[str, int]
) -> dict[str, int]:
    present = set(names.values()) - {""}
    numbers = {name: earlier[name] for name in present if name in earlier}
    labels = sorted(names, key=lambda e: (declared.get(e, MOST_CLASS_ID), class_order(names[e])))
    # A class that is renamed takes its number along.
    for label in labels:
        if names[label] and label in earlier and label not in present:
            numbers.setdefault(names[label], earlier[label])
    taken = {*earlier.values(), *numbers.values()}
    for label in labels:
        name, wish = names[label], declared.get(label, 0)
        if name and name not in numbers:
            is_free = 0 < wish <= MOST_CLASS_ID and wish not in taken
            numbers[name] = wish if is_free else max(taken, default=0) + 1
            taken.add(numbers[name])
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def number_classes(
    used: Collection[str], declared: Mapping[str, int], config: AnnotationFlags, parent: Parent
) -> Classes:
    """`declared` has the numbers that the files give, also of classes that no object has."""
    if not all(map(str.strip, used)):
        reason = "a class has no name, so its objects would be lost."
        raise InputError(str(config.annotations), reason, "Give it one.")
    names = _names({*used, *declared}, config)
    if config.object_classes:
        return Classes(names, {name: at for at, name in enumerate(config.object_classes, 1)}, {})
    _refuse_lookalikes({names[label] for label in used} - {""}, str(config.annotations))
    earlier = parent.catalogue.header.memo.get(_MEMO, {}) if parent.catalogue else {}
    numbers = _numbered(names, declared, earlier)
    if max(numbers.values(), default=0) > MOST_CLASS_ID:
        reason = f"its classes would be numbered beyond {MOST_CLASS_ID:,}."
        raise InputError(str(config.annotations), reason, "List them in --object_classes.")
    retired = {name: number for name, number in earlier.items() if name not in numbers}
    return Classes(names, numbers, retired)
