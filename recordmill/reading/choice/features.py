"""Picking features by their names."""

from collections.abc import Collection, Iterable, Mapping

from recordmill.errors import RecordmillError, did_you_mean, some_of
from recordmill.schemas.description import Feature, tables_of


def feature_names(wanted: Iterable[str] | str | None) -> tuple[str, ...] | None:
    if wanted is None:
        return None
    names = (wanted,) if isinstance(wanted, str) else tuple(dict.fromkeys(wanted))
    if not names:
        raise ValueError("features must name at least one")
    return names


def require_features(wanted: Iterable[str], known: Collection[str], place: str) -> None:
    for name in wanted:
        if name not in known:
            raise RecordmillError(
                f"features: {place} has no '{name}'. It has {some_of(list(known), 30)}."
                + did_you_mean(name, known)
            )


def needed_features(
    wanted: Iterable[str], features: Mapping[str, Feature], place: str
) -> list[str]:
    """Returns those that must be decoded to give the wanted ones, in their stored order."""
    tables = tables_of(features)
    require_features(wanted, [*features, *tables], place)
    needed = {column for name in wanted for column in tables.get(name, [name])}
    needed |= {features[name].masks_of for name in needed}
    return [name for name in features if name in needed]
