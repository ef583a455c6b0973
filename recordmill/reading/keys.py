"""The text by which records belong together, such as a patient's name."""

from recordmill.engine.splits import group_of
from recordmill.errors import InputError, some_of
from recordmill.schemas.features import feature_values, parse_message
from recordmill.schemas.reading import NamesAKey


def as_words(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def key_of(payload: bytes, config: NamesAKey, path: str, record: int) -> str:
    """Raises InputError if the record has none."""
    try:
        features = parse_message(payload)[0]
    except ValueError as error:
        raise InputError(path, f"record {record:,}: {error}.", "Leave out --key.") from error
    if config.key not in features or not len(values := feature_values(features[config.key])):
        others = some_of(sorted(set(features) - {config.key}), 20) or "none"
        reason = f"record {record:,} has no value of '{config.key}'. Its features are {others}."
        raise InputError(path, reason, "Check --key.")
    text = ", ".join(map(as_words, values.tolist()))
    if (key := group_of(text, config.key_pattern) if config.key_pattern else text) is None:
        reason = f"--key_pattern finds nothing in '{text[:200]}', of record {record:,}."
        raise InputError(path, reason, "Widen the expression.")
    return key.replace("\0", ", ")
