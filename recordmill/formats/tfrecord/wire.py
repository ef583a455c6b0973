"""The bytes around an Example's values, for where filling protobuf's messages is too slow."""

from collections.abc import Iterable

from recordmill.schemas.example import Example

_KINDS = {"bytes_list": 1, "raw": 1, "float_list": 2, "int64_list": 3}


def varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def field_head(number: int, size: int) -> bytes:
    """Returns what precedes `size` bytes in a message's field."""
    return varint(number << 3 | 2) + varint(size)


def entry_head(name: str, stored: str, size: int, is_one_value: bool = True) -> bytes:
    """Returns a feature's entry, up to the `size` bytes of its one value or of its whole list."""
    head = field_head(1, size) if is_one_value and (size or _KINDS[stored] == 1) else b""
    head = field_head(_KINDS[stored], len(head) + size) + head
    key = name.encode()
    head = field_head(1, len(key)) + key + field_head(2, len(head) + size) + head
    return field_head(1, len(head) + size) + head


def int64_entry(name: str, numbers: Iterable[int]) -> bytes:
    values = Example().features.feature[name].int64_list
    values.value.extend(numbers)
    data: bytes = values.SerializeToString()
    return entry_head(name, "int64_list", len(data), is_one_value=False) + data
