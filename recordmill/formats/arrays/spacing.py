"""The size of a voxel and the position of the first one, as a header states them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# The SI prefixes that OME allows, by their names and their symbols.
_PREFIXES = {
    "kilo": ("k", 1e3),
    "": ("", 1.0),
    "deci": ("d", 1e-1),
    "centi": ("c", 1e-2),
    "milli": ("m", 1e-3),
    "micro": ("u", 1e-6),
    "nano": ("n", 1e-9),
    "pico": ("p", 1e-12),
    "femto": ("f", 1e-15),
}
METRES = {f"{symbol}m": metres for symbol, metres in _PREFIXES.values()}
METRES |= {"angstrom": 1e-10, "inch": 0.0254, "foot": 0.3048}

_SPELLINGS = {unit: unit for unit in METRES}
_SPELLINGS |= {f"{name}meter": f"{symbol}m" for name, (symbol, _) in _PREFIXES.items()}
# The micro sign, the Greek letter, and the micro sign as ImageJ escapes it.
_SPELLINGS |= dict.fromkeys(["\u00b5m", "\u03bcm", "\\u00b5m", "micron"], "um")
_SPELLINGS |= dict.fromkeys(["\u00e5", "\\u00c5", "\u00e5ngstr\u00f6m"], "angstrom")
_SPELLINGS |= {"in": "inch", "inche": "inch", "ft": "foot"}


def unit_named(text: object) -> str:
    """Returns our name for a unit of length, or nothing for any other text."""
    singular = str(text).strip().lower().replace("metre", "meter").removesuffix("s")
    return "" if str(text).strip() == "ms" else _SPELLINGS.get(singular, "")


def converted(length: float, unit: str, wanted: str) -> float:
    """A length is left as it is if either unit is unknown."""
    if not unit or not wanted or unit == wanted:
        return length
    # Rounded, so that 250 nm is 0.25 um and not a neighbouring float.
    return float(f"{length * METRES[unit] / METRES[wanted]:.12g}")


class Spacing(NamedTuple):
    sizes: Mapping[str, float] = {}
    """By axis."""
    unit: str = ""
    origin: Mapping[str, float] | None = None
    """The first voxel's position by axis, if the header places the array."""
    descending: str = ""
    """The axes along which positions fall."""

    @classmethod
    def of(
        cls, stated: Iterable[tuple[str, Any, Any]], origin: Mapping[str, Any] | None = None
    ) -> "Spacing":
        """From axes with their sizes and units. All take the unit of x."""
        spatial = [each for each in stated if each[0] in ("z", "y", "x")]
        units = {axis: unit_named(unit) for axis, _, unit in spatial}
        unit = units.get("x", "")
        sizes, descending = {}, ""
        for axis, size, _ in spatial:
            if size is None or not 0 < abs(float(size)) < math.inf:
                continue
            # By way of text, so that 0.7 in 32 bits stays 0.7.
            sizes[axis] = converted(abs(float(str(size))), units[axis], unit)
            if float(size) < 0:
                descending += axis
        if origin is not None:
            origin = {
                axis: converted(float(str(position)), units.get(axis, ""), unit)
                for axis, position in origin.items()
                if axis in ("z", "y", "x")
            }
        return cls(sizes, unit if sizes else "", origin, descending)
