"""Which mask belongs to which image, from names alone."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recordmill.formats.suffixes import one_spelling, spellings_of
from recordmill.inputs.listing import matches_glob

_FIELD = re.compile(r"(\{dir\}|\{stem\})")
_SCRIPTS_MASK_SUFFIX = "_mask.jpg"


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
        self._mask_shape = re.compile(shape, re.I | re.S)
        # A name may fit both rules, as a_mask.jpg fits *.jpg. The rule that says more takes it.
        image_rule = re.sub(r"[*?]", "", flags.image_glob or flags.image_suffix)
        image_rule = self.image_root + image_rule
        mask_rule = self.mask_root + _FIELD.sub("", plain)
        # As for a.tif with a.tiff beside it, where the flags say that one is the other's mask.
        self._spelling_decides = mask_rule.lower() in spellings_of(image_rule.lower())[1:]
        self._masks_win = len(one_spelling(mask_rule)) > len(one_spelling(image_rule))
        self._masks_lie_inside = self.mask_root[:-1].startswith(self.image_root)
        self.masks_may_lack_suffix = (
            not self.image_root.startswith(self.mask_root)
            and not self.has_pattern
            and flags.mask_suffix == _SCRIPTS_MASK_SUFFIX
        )

    def _spellings(self, name: str) -> list[str]:
        return [name] if self._spelling_decides else spellings_of(name)

    def looks_like_a_mask(self, name: str) -> bool:
        return any(map(self._mask_shape.fullmatch, self._spellings(name)))

    def _fits_image_rule(self, name: str) -> bool:
        if self._glob:
            return matches_glob(name.lower().split("/"), self._glob)
        return name.lower().endswith(self._suffix)

    def as_mask_name(self, image: str) -> str | None:
        """Returns an image's own path under the mask folder, if it lies there."""
        path = self.image_root + image
        return path[len(self.mask_root) :] if path.startswith(self.mask_root) else None

    def is_image(self, name: str) -> bool:
        if not any(map(self._fits_image_rule, self._spellings(name))):
            return False
        among_masks = self.as_mask_name(name)
        if among_masks is None:
            return True
        return not self._masks_lie_inside and not (
            self._masks_win and self.looks_like_a_mask(among_masks)
        )

    def folder_and_stem(self, image: str) -> tuple[str, str]:
        folder, _, name = image.rpartition("/")
        for spelling in self._spellings(name):
            if self._suffix and spelling.lower().endswith(self._suffix):
                return folder, spelling[: -len(self._suffix)]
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
    ambiguous: dict[str, list[str]] = field(default_factory=dict)
    """Images with several files that could be their mask, with those files."""
    orphans: list[str] = field(default_factory=list)
    """Masks without an image."""

    @property
    def rejected(self) -> list[str]:
        return [*self.unmatched, *self.contested, *self.ambiguous]


def _pair(images: Sequence[str], pool: dict[str, str], mask_of: Callable[[str], str]) -> Pairing:
    """Takes the masks that are found out of `pool`."""
    sought = [pool.get(wanted, wanted) for wanted in map(mask_of, images)]
    are_there = [wanted in pool for wanted in sought]
    for wanted in sought:
        pool.pop(wanted, None)
    spare: dict[str, list[str]] = {}
    for name in pool:
        spare.setdefault(one_spelling(_folded(name)), []).append(name)

    pairing = Pairing()
    for image, wanted, is_there in zip(images, sought, are_there, strict=True):
        candidates = spare.get(one_spelling(_folded(wanted)), []) if spare else []
        if is_there:
            # The exact name beats another letter case, but .tif is no better than .tiff.
            rivals = [name for name in candidates if _folded(name) != _folded(wanted)]
            candidates = [wanted, *rivals]
        for name in candidates:
            pool.pop(name, None)
        if not candidates:
            pairing.unmatched.append(image)
        elif len(candidates) > 1:
            pairing.ambiguous[image] = sorted(candidates)
        else:
            pairing.masks[image] = candidates[0]
    claims = Counter(pairing.masks.values())
    for image in [image for image, mask in pairing.masks.items() if claims[mask] > 1]:
        pairing.contested[image] = pairing.masks.pop(image)
    return pairing


def pair_names(
    image_names: Collection[str], mask_names: Collection[str], naming: Naming
) -> Pairing:
    images = sorted(filter(naming.is_image, image_names))
    # To the listing's own strings, so that a million pairs need no second copy of each.
    pool = {name: name for name in mask_names}
    for image in images:
        pool.pop(naming.as_mask_name(image) or "", None)
    if naming.masks_may_lack_suffix and not any(map(naming.looks_like_a_mask, pool)):
        # The replaced script's other layout: a folder of masks that are all named as their images.
        return _pair(
            images, pool, lambda name: posixpath.join(*naming.folder_and_stem(name)) + ".jpg"
        )
    pairing = _pair(images, pool, naming.mask_of)
    pairing.orphans = sorted(filter(naming.looks_like_a_mask, pool))
    return pairing
