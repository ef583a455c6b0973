"""Which mask belongs to a DICOM series: by reference, or for other formats by name."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence

from recordmill import storage
from recordmill.errors import InputError, some_of
from recordmill.formats import images
from recordmill.formats.arrays.dicom.headers import Header
from recordmill.formats.arrays.dicom.series import Series
from recordmill.formats.files import is_folder
from recordmill.jobs.patches.finding.by_name import ending_of
from recordmill.jobs.patches.finding.folders import Files, folders_above
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import ListedVolume, Volume


def relative_place(series: Series, root: str) -> str:
    return series.place.removeprefix(root).lstrip("/") or "."


def drawn_on(series: Series, masks: Sequence[Header]) -> ListedVolume | None:
    """Returns all the DICOM-SEG and RTSTRUCT files that refer to the series."""
    paths = tuple(each.file.path for each in masks if series.has_mask(each))
    return ListedVolume(path=paths[0], files=paths) if paths else None


def _stem(name: str, config: PatchesConfig) -> str | None:
    """Returns None for a file that is no mask."""
    ending = config.mask_suffix or (ending_of(name) if config.mask_dir else "")
    if not ending or not name.lower().endswith(ending.lower()) or not ending_of(name):
        return None
    if not config.mask_suffix and len(config.patch_size) == 3 and ending in images.SUFFIXES:
        return name[: -len(ending)] if ending.startswith(".tif") else None
    return name[: -len(ending)].rstrip("/")


class MaskFinder:
    def __init__(
        self,
        drawn: Sequence[Header],
        files: Files,
        mask_series: Sequence[Series],
        series_count: int,
        config: PatchesConfig,
    ) -> None:
        self._config, self._is_only_series = config, series_count == 1
        self._drawn: dict[str, list[Header]] = defaultdict(list)
        for mask in drawn:
            for uid in mask.refers_to or [mask.space]:
                self._drawn[uid].append(mask)
        stems = [(_stem(name, config), file.path) for name, file in sorted(files.items())]
        stems += [(relative_place(each, str(config.mask_dir)), each.place) for each in mask_series]
        self._named: dict[str, list[str]] = defaultdict(list)
        for stem, path in stems:
            if stem is not None:
                folder, own = posixpath.split(stem.casefold())
                for key in {stem.casefold(), own, f"{folder}/"}:
                    self._named[key].append(path)

    def _names(self, series: Series) -> Iterator[str]:
        """Yields what its mask may be called, or its folder with a slash. The surest are first."""
        place = relative_place(series, str(self._config.image_dir))
        if len(series.headers) == 1:
            yield posixpath.splitext(place)[0]
        paths = [place, *reversed(list(folders_above(place)))]
        yield from (series.name.partition("/")[2], series.first.series_uid, *paths)
        yield from (f"{path}/" for path in paths)
        yield from (series.first.patient, series.name.partition("/")[0])
        if self._is_only_series:
            yield "/"

    def _by_pattern(self, series: Series, pattern: str) -> Volume | None:
        folder, stem = posixpath.split(relative_place(series, str(self._config.image_dir)))
        name = posixpath.normpath(pattern.replace("{dir}", folder or ".").replace("{stem}", stem))
        path = storage.join(self._config.mask_dir or str(self._config.image_dir), name)
        return Volume(path=path) if storage.stat(path) or is_folder(path) else None

    def mask_of(self, series: Series) -> Volume | None:
        if self._config.mask_pattern:
            return self._by_pattern(series, self._config.mask_pattern)
        first = series.first
        drawn = [
            each for uid in (first.series_uid, first.space) for each in self._drawn.get(uid, ())
        ]
        names_other_files = ending_of(self._config.mask_suffix or "")
        if self._config.mask_dir:
            drawn = [e for e in drawn if e.file.path.startswith(f"{self._config.mask_dir}/")]
        if drawn and not names_other_files:
            return drawn_on(series, drawn)
        named = (self._named.get(name.casefold()) for name in self._names(series))
        paths = next(filter(None, named), [])
        if len(paths) > 1:
            reason = f"each of {some_of(paths)} could be the mask of {series.title}."
            raise InputError(series.place, reason, "Keep one, or choose with --mask_suffix.")
        return Volume(path=paths[0], dataset=self._config.mask_dataset or "") if paths else None
