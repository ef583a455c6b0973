"""Working out, for an error message, the flags that would pair a folder's files."""

import difflib
import itertools
import posixpath
import random
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from recordmill.formats import arrays
from recordmill.jobs.masks.pairing import Naming

_SAMPLE = 200
_PROBES = 5
_MOST_CANDIDATES = 30
# Where images and masks end alike, a rule works both ways, and only the names tell which is meant.
_MASK_WORDS = re.compile(r"mask|label|seg|annot|gt|truth", re.I)


class _Rule(NamedTuple):
    image: str
    mask: str
    image_suffix: str
    mask_pattern: str


def endings_found(names: Collection[str]) -> str:
    counts = Counter(posixpath.splitext(name)[1].lower() or "(none)" for name in names)
    return ", ".join(f"{count:,} {ending}" for ending, count in counts.most_common(5))


def _folder_rule(folder: str, mask_folder: str) -> str:
    if mask_folder == folder:
        return "{dir}/"
    if folder and mask_folder.endswith(f"/{folder}"):
        return mask_folder.removesuffix(folder) + "{dir}/"
    if folder and posixpath.commonpath([folder, mask_folder]):
        return posixpath.join("{dir}", posixpath.relpath(f"/{mask_folder}", f"/{folder}"), "")
    return posixpath.join(mask_folder, "")


def _rules(image: str, masks: Sequence[str], naming: Naming) -> Iterator[_Rule]:
    """Yields a rule for each file that has a start of the image's name in its own."""
    folder, name = posixpath.split(image)
    for cut in reversed([found.start() for found in re.finditer(r"(?<=.)[._\- ]", name)][-3:]):
        stem = name[:cut]
        holding = (mask for mask in masks if stem in mask and stem in posixpath.basename(mask))
        for mask in itertools.islice(holding, _MOST_CANDIDATES):
            mask_folder, mask_name = posixpath.split(mask)
            pattern = _folder_rule(folder, mask_folder) + mask_name.replace(stem, "{stem}", 1)
            if mask != naming.as_mask_name(image):
                yield _Rule(image, mask, name[cut:], pattern)


def _paired(rule: _Rule, sample: Sequence[str], masks: set[str]) -> int:
    found = set()
    for folder, name in map(posixpath.split, sample):
        if name.endswith(rule.image_suffix):
            stem = name.removesuffix(rule.image_suffix)
            mask = rule.mask_pattern.replace("{dir}", folder or ".").replace("{stem}", stem)
            found.add(posixpath.normpath(mask))
    return len(found & masks)


def _flags(rule: _Rule, naming: Naming) -> str:
    flags = {"image_suffix": rule.image_suffix}
    prefix, is_plain, suffix = rule.mask_pattern.partition("{dir}/{stem}")
    if is_plain and not naming.has_pattern:
        flags |= {"mask_dir": naming.mask_root + prefix} if prefix else {}
        flags["mask_suffix"] = suffix
    else:
        flags["mask_pattern"] = rule.mask_pattern
    return " ".join(f"--{name}={shlex.quote(value)}" for name, value in flags.items())


def explain_mismatch(unmatched: Sequence[str], mask_names: Collection[str], naming: Naming) -> str:
    """Returns the name sought for one image, the nearest found, and flags that pair the most."""
    sample = random.Random(0).sample(unmatched, min(len(unmatched), _SAMPLE))
    masks = sorted(name for name in mask_names if name.lower().endswith(arrays.SUFFIXES))
    pool = set(masks)
    probes = sorted(sample, key=lambda name: len(_MASK_WORDS.findall(name)))[:_PROBES]
    scores = {
        rule: (count * 4 >= len(sample), bool(_MASK_WORDS.search(rule.mask_pattern)), count)
        for image in probes
        for rule in _rules(image, masks, naming)
        for count in [_paired(rule, sample, pool)]
    }
    best = max(scores, key=scores.__getitem__, default=None)
    image = best.image if best else probes[0]
    sought = naming.mask_of(image)
    text = f"For {image}, the mask sought was {naming.mask_root}{sought}."
    if best and scores[best][0]:
        flags = _flags(best, naming)
        return f"{text} The nearest is {best.mask}. These flags would pair them: {flags}"
    others = [name for name in masks[:5000] if name != naming.as_mask_name(image)]
    nearest = difflib.get_close_matches(sought, others, n=1, cutoff=0)
    found = f"The nearest is {nearest[0]}." if nearest else "No other image file is there."
    return f"{text} {found} Check --mask_dir, and --mask_suffix or --mask_pattern."
