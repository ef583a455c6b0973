"""The text by which records belong together, such as a patient's name."""

import hashlib

from recordmill.errors import InputError, some_of
from recordmill.inputs.splits.given import group_of
from recordmill.schemas.features import feature_values, parse_message
from recordmill.schemas.reading import NamesAKey

_MOST_SPELT_BYTES = 1000


def as_words(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _shortened(value: object) -> str:
    """A whole image may be the key, and is quicker to digest than to spell out."""
    if isinstance(value, bytes) and len(value) > _MOST_SPELT_BYTES:
        return f"sha256:{hashlib.sha256(value).hexdigest()}"
    return as_words(value)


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
    words = as_words if config.key_pattern else _shortened
    text = ", ".join(map(words, values.tolist()))
    key = group_of(text, config.key_pattern) if config.key_pattern else text
    if key is None:
        reason = f"--key_pattern finds nothing in '{text[:200]}', of record {record:,}."
        raise InputError(path, reason, "Widen the expression.")
    return key.replace("\0", ", ")
