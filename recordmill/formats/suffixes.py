"""The suffixes that have two spellings."""

_SHORT_SUFFIXES = {"tiff": "tif", "jpeg": "jpg"}
_OTHER_SUFFIXES = _SHORT_SUFFIXES | {short: long for long, short in _SHORT_SUFFIXES.items()}


def one_spelling(name: str) -> str:
    """Returns a name or a suffix with .tif in place of .tiff, and .jpg in place of .jpeg."""
    start, dot, suffix = name.rpartition(".")
    return start + dot + _SHORT_SUFFIXES.get(suffix.lower(), suffix)


def spellings_of(name: str) -> list[str]:
    """Returns the name, and then the same with the other spelling of its suffix, if it has one."""
    start, dot, suffix = name.rpartition(".")
    other = _OTHER_SUFFIXES.get(suffix.lower())
    return [name, start + dot + other] if other else [name]
