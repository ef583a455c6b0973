"""Which mask belongs to which image, from names alone."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from recordmill.engine.inputs import matches_glob

_FIELD = re.compile(r"(\{dir\}|\{stem\})")


def _folded(name: str) -> str:
    """Letter case and the composition of accents differ between cameras and between systems."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).lower()


class NameFlags(NamedTuple):
    image_dir: str
    image_suffix: str
    image_glob: str | None
    mask_dir: str | None
    mask_suffix: str
    mask_pattern: str | None


class Naming:
    """The rule from an image's path under `image_root` to its mask's under `mask_root`."""

    def __init__(self, flags: NameFlags, image_root: str, mask_root: str) -> None:
        self.image_root, self.mask_root = image_root.rstrip("/") + "/", mask_root.rstrip("/") + "/"
        self._suffix = flags.image_suffix.lower()
        self._glob = flags.image_glob and posixpath.normpath(flags.image_glob.lower()).split("/")
        self.has_pattern = flags.mask_pattern is not None
        pattern = flags.mask_pattern or "{dir}/{stem}" + flags.mask_suffix
        self._pieces = _FIELD.split(pattern)
        self._needs_normalising = "./" in pattern or "//" in pattern
        plain = pattern.removeprefix("./")
        # A {dir} that is only part of a folder's name, as in {dir}annot/, ends in no slash.
        is_whole = re.search(r"\{dir\}/", plain)
        plain = re.sub(r"\{dir\}(/\.\.)*/", "{dir}", plain)
        wild = {"{dir}": "(?:.*/)?" if is_whole else ".*", "{stem}": "[^/]+"}
        shape = "".join(wild.get(piece) or re.escape(piece) for piece in _FIELD.split(plain))
        self.looks_like_a_mask = re.compile(shape, re.I | re.S).fullmatch
        # A name may fit both rules, as a_mask.jpg fits *.jpg. The rule that says more takes it.
        image_rule = re.sub(r"[*?]", "", flags.image_glob or flags.image_suffix)
        self._masks_win = len(self.mask_root + _FIELD.sub("", plain)) > len(
            self.image_root + image_rule
        )
        self._masks_lie_inside = self.mask_root[:-1].startswith(self.image_root)

    def as_mask_name(self, image: str) -> str | None:
        """Returns an image's own path under the mask folder, if it lies there."""
        path = self.image_root + image
        return path[len(self.mask_root) :] if path.startswith(self.mask_root) else None

    def is_image(self, name: str) -> bool:
        lower = name.lower()
        if not (
            matches_glob(lower.split("/"), self._glob)
            if self._glob
            else lower.endswith(self._suffix)
        ):
            return False
        if (among_masks := self.as_mask_name(name)) is None:
            return True
        return not self._masks_lie_inside and not (
            self._masks_win and self.looks_like_a_mask(among_masks)
        )

    def folder_and_stem(self, image: str) -> tuple[str, str]:
        folder, _, name = image.rpartition("/")
        if self._suffix and name.lower().endswith(self._suffix):
            return folder, name[: -len(self._suffix)]
        return folder, posixpath.splitext(name)[0]

    def mask_of(self, image: str) -> str:
        folder, stem = self.folder_and_stem(image)
        values = {"{dir}": folder or ".", "{stem}": stem}
        mask = "".join([values.get(piece, piece) for piece in self._pieces])
        return posixpath.normpath(mask) if self._needs_normalising else mask.removeprefix("./")


@dataclass
class Pairing:
    masks: dict[str, str] = field(default_factory=dict)
    """By image, in name order."""
    unmatched: list[str] = field(default_factory=list)
    contested: dict[str, str] = field(default_factory=dict)
    """Images that all have the same mask, with that mask."""
    orphans: list[str] = field(default_factory=list)
    """Masks without an image."""
    fallbacks: int = 0


def pair_names(
    image_names: Collection[str], mask_names: Collection[str], naming: Naming
) -> Pairing:
    images = sorted(filter(naming.is_image, image_names))
    # To the listing's own strings, so that a million pairs need no second copy of each.
    pool = {name: name for name in mask_names}
    for image in images:
        pool.pop(naming.as_mask_name(image) or "", None)
    sought = [pool.get(wanted := naming.mask_of(image), wanted) for image in images]
    are_there = [wanted in pool for wanted in sought]
    for wanted in sought:
        pool.pop(wanted, None)
    spare = set(pool)
    del pool
    spellings: dict[str, list[str]] = {}
    for name in spare:
        spellings.setdefault(_folded(name), []).append(name)

    def respelt(name: str) -> str | None:
        found = spellings.get(_folded(name), ())
        return name if name in found else found[0] if len(found) == 1 else None

    pairing = Pairing()
    for image, wanted, is_there in zip(images, sought, are_there, strict=True):
        mask = wanted if is_there else respelt(wanted)
        if mask is None and not naming.has_pattern:
            mask = respelt(posixpath.join(*naming.folder_and_stem(image)) + ".jpg")
            pairing.fallbacks += mask is not None
        if mask is None:
            pairing.unmatched.append(image)
        else:
            pairing.masks[image] = mask
    claims = Counter(pairing.masks.values())
    for image in [image for image, mask in pairing.masks.items() if claims[mask] > 1]:
        pairing.contested[image] = pairing.masks.pop(image)
    pairing.orphans = sorted(filter(naming.looks_like_a_mask, spare.difference(claims)))
    return pairing
