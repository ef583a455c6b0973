"""What the records of any tool hold, found by reading them all."""

from collections.abc import Iterable, Iterator
from typing import Any

from recordmill.errors import RecordmillError
from recordmill.schemas.description import Feature, Member, Members
from recordmill.schemas.features import parse_message

WHOLE_PAYLOAD = {"payload": Member("", Feature.of("bytes", ()))}
_DTYPES = {"bytes_list": "bytes", "int64_list": "int64", "float_list": "float32"}

# A feature's name, whether it is a feature list, its kind if it has one, and its length.
_Sighting = tuple[str, bool, str | None, int]


def _sightings(payload: bytes) -> Iterator[_Sighting]:
    def seen(feature: Any) -> tuple[str | None, int]:
        kind = feature.WhichOneof("kind")
        return kind, len(getattr(feature, kind).value) if kind else 0

    context, lists = parse_message(payload)
    for name in context:
        yield name, False, *seen(context[name])
    for name, steps in lists.items():
        yield from ((name, True, *each) for each in set(map(seen, steps)) or [(None, 0)])


def inferred_members(where: str, payloads: Iterable[bytes]) -> Members:
    """A feature that has one value in every record is a scalar."""
    kinds, lengths = dict[str, set[tuple[bool, str]]](), dict[str, int | None]()
    everywhere, last = None, None
    for payload in payloads:
        try:
            sightings = set(_sightings(payload))
        except ValueError:
            return WHOLE_PAYLOAD
        if sightings == last:
            continue
        last, names = sightings, {each[0] for each in sightings}
        everywhere = names if everywhere is None else everywhere & names
        for name, is_sequence, kind, length in sightings:
            kinds.setdefault(name, set()).add((is_sequence, kind or ""))
            lengths[name] = length if lengths.get(name, length) == length else None
    members = {}
    for name, found in sorted(kinds.items()):
        typed = {each for each in found if each[1]}
        if len(typed) > 1 or len(dict(found)) > 1:
            raise RecordmillError(
                f"{where}: the feature '{name}' has different types in different records. Name "
                "the files of one dataset."
            )
        is_sequence, kind = min(typed or found)
        size = lengths[name] if name in (everywhere or ()) else None
        shape = () if size == 1 else (size or None,)
        members[name] = Member(name, Feature.of(_DTYPES.get(kind, "bytes"), shape, is_sequence))
    return members or WHOLE_PAYLOAD
