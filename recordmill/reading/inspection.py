"""What is in anyone's TFRecord file, as plain values that JSON can hold."""

import base64
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from recordmill.dataset.outputs import owners_of
from recordmill.errors import UsageError
from recordmill.reading.described import described_arrays, described_features
from recordmill.reading.reader import RecordReader
from recordmill.schemas.features import decode_features
from recordmill.schemas.manifest import Row
from recordmill.schemas.reading import InspectConfig

_SAMPLE_RECORDS = 100
_SAMPLE_BYTES = 64 << 20
_TYPES = {"i": "int64", "f": "float", "O": "bytes"}


def _span(numbers: list[int]) -> list[int] | None:
    return [min(numbers), max(numbers)] if numbers else None


def features_of(payload: bytes) -> dict[str, Any] | None:
    try:
        return decode_features(payload)
    except ValueError:
        return None


def describe_features(payloads: Iterable[bytes]) -> dict[str, Any]:
    seen: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    sizes, others = [], 0
    for payload in itertools.islice(payloads, _SAMPLE_RECORDS):
        sizes.append(len(payload))
        features = features_of(payload)
        others += features is None
        for name, value in (features or {}).items():
            steps = value if isinstance(value, list) else [value]
            kind = _TYPES[steps[0].dtype.kind] if steps else "empty"
            facts = seen[name, f"sequence of {kind}" if isinstance(value, list) else kind]
            facts["steps"].append(len(steps))
            for step in steps:
                facts["values"].append(len(step))
                facts["bytes"] += map(len, step) if step.dtype == object else ()
        if sum(sizes) > _SAMPLE_BYTES:
            break
    described = [
        {
            "name": name,
            "type": kind,
            "records": len(facts["steps"]),
            "steps": _span(facts["steps"]) if kind.startswith("sequence") else None,
            "values": _span(facts["values"]),
            "bytes_per_value": _span(facts["bytes"]),
        }
        for (name, kind), facts in sorted(seen.items())
    ]
    return {
        "sampled": len(sizes),
        "record_bytes": _span(sizes),
        "not_examples": others,
        "features": described,
    }


def shown_span(span: list[int] | None) -> str:
    return " to ".join(f"{end:,}" for end in dict.fromkeys(span or ()))


def feature_rows(described: dict[str, Any]) -> list[Row]:
    has_steps = any(feature["steps"] for feature in described["features"])
    return [
        {
            "feature": feature["name"],
            "type": feature["type"].removeprefix("sequence of "),
            **({"steps": shown_span(feature["steps"])} if has_steps else {}),
            "in records": feature["records"],
            "values": shown_span(feature["values"]),
            "bytes per value": shown_span(feature["bytes_per_value"]),
        }
        for feature in described["features"]
    ]


def _plain(value: Any) -> Any:
    """Bytes become text if they are UTF-8, else base64. JSON has no NaN, so that is text too."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int | str | complex):
        return str(value) if isinstance(value, complex) else value
    return list(map(_plain, value)) if isinstance(value, list) else _plain(value.tolist())


def inspect(config: InspectConfig) -> dict[str, Any]:
    """Counts all records, and describes the features of the first hundred."""
    limits = config.model_dump(include={"max_record_mb", "max_expansion", "check_manifest"})
    with RecordReader(config.paths, **limits) as reader:
        found = {"files": reader.paths, "records": len(reader), **describe_features(reader)}
        owners = owners_of(reader.paths) if config.check_manifest else {}
        is_covered = len(owners) == len(set(reader.paths))
        described = described_features(owners.values()) if is_covered else None
        if described:
            found["described"] = {name: str(feature) for name, feature in described.items()}
        if config.record is not None:
            if not -len(reader) <= config.record < len(reader):
                raise UsageError(
                    f"--record {config.record}: there are {len(reader):,} records, from 0."
                )
            payload = reader[config.record]
            features = described_arrays(described, payload) if described else features_of(payload)
            record: dict[str, Any] = {"number": config.record % len(reader), "bytes": len(payload)}
            if features is None:
                record["payload"] = _plain(payload)
            else:
                record["features"] = {name: _plain(value) for name, value in features.items()}
            found["record"] = record
    return found
