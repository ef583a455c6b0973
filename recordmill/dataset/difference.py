"""What `recordmill diff` finds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Difference:
    """The names of the inputs that differ between two versions, and the settings that do."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)
    """By their new names."""
    moved: list[str] = field(default_factory=list)
    earlier_names: dict[str, str] = field(default_factory=dict)
    """Of the renamed."""
    splits: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Of the moved, before and after."""
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    classes: tuple[list[str], list[str]] | None = None
