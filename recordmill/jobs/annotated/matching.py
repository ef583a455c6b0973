"""Finding the image that an annotation means, whatever machine its path is from."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recordmill.formats import arrays, images, slide
from recordmill.inputs.splits.given import split_named

_IMAGE_SUFFIXES = sorted({*images.SUFFIXES, *slide.SUFFIXES, *arrays.SUFFIXES})
_IMAGE_SUFFIX = re.compile(rf"(\.ome)?({'|'.join(map(re.escape, _IMAGE_SUFFIXES))})$")
# These folders say what a file is, and not which.
_KIND = re.compile(r"\.*|(jpeg)?images?|imgs?|labels?|masks?|instances?|annotations?|xmls?|jsons?")
_SPLIT = r"(train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?)(?:[-_]?\d{4})?"


def split_of_folder(folder: str) -> str:
    found = re.fullmatch(_SPLIT, folder.casefold())
    return (split_named(found[1]) or "") if found else ""


def split_in_path(path: str) -> str:
    """Returns that of the first folder which is named for one, such as train2017."""
    return next(filter(None, map(split_of_folder, path.split("/")[:-1])), "")


def split_of_file(path: str) -> str:
    """For a file of many images, such as instances_val2017.json."""
    words = re.split(r"[-_. ]", path.rpartition("/")[2])
    return next(filter(None, map(split_of_folder, words)), "") or split_in_path(path)


class _Name(NamedTuple):
    folders: tuple[str, ...]
    stem: str
    spelt: str

    @classmethod
    def of(cls, path: str) -> "_Name":
        *folders, spelt = unicodedata.normalize("NFC", path.strip()).replace("\\", "/").split("/")
        telling = (each.casefold() for each in folders if not _KIND.fullmatch(each.casefold()))
        stem = _IMAGE_SUFFIX.sub("", spelt.casefold())
        return cls(tuple(split_of_folder(each) or each for each in telling), stem, spelt)

    @property
    def folder(self) -> str:
        return self.folders[-1] if self.folders else ""


class Match(NamedTuple):
    images: Sequence[str]
    """Several if they fit equally well."""
    fit: tuple[int, ...] = ()


class ImageNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._folders = set[str]()
        for name in names:
            parsed = _Name.of(name)
            self._by_stem[parsed.stem].append(name)
            self._by_folder[parsed.folder, parsed.stem].append(name)
            self._folders.add(parsed.folder)

    def match(self, path: str, split: str = "") -> Match:
        """`split` decides between images of one name in folders such as train and val."""
        wanted = _Name.of(path)
        candidates = self._by_folder.get((wanted.folder, wanted.stem), [])
        # A namesake in another folder is another image, if the folder that was meant is here.
        if not wanted.folder or wanted.folder not in self._folders:
            candidates = self._by_stem.get(wanted.stem, [])

        def fit(name: str) -> tuple[int, ...]:
            own = _Name.of(name)
            ends = zip(reversed(own.folders), reversed(wanted.folders), strict=False)
            shared = next((at for at, (a, b) in enumerate(ends) if a != b), None)
            if shared is None:
                shared = min(len(own.folders), len(wanted.folders))
            is_spelt_so = wanted.spelt in (own.spelt, own.spelt.rpartition(".")[0])
            return shared, split in own.folders, own.folders == wanted.folders, is_spelt_so

        fits = {name: fit(name) for name in candidates}
        best = max(fits.values(), default=())
        return Match([name for name, own in fits.items() if own == best], best)
