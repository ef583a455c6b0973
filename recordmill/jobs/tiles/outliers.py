"""The report's table of slides, with those first that differ from the others."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.manifests import read_stored
from recordmill.errors import InputError
from recordmill.formats.files import map_inputs
from recordmill.jobs.tiles.grid import Status
from recordmill.jobs.tiles.surveys import (
    ARTIFACT_COLOUR,
    REGION_COLOUR,
    STATUS_COLOURS,
    Survey,
    survey_path,
)
from recordmill.report.datasets import Dataset
from recordmill.report.figures import Figure, Section

# In deviations, as the median absolute deviation estimates them. Iglewicz and Hoaglin's limit.
_OUTLIER = 3.5
_DEVIATIONS_PER_MAD = 1.4826
# In a uniform cohort, a small difference would else be a great many deviations.
_LEAST_LOG_DEVIATION = 0.2
_LEAST_SHARE_DEVIATION = 0.05
_FILTERS = (Status.GLASS, Status.GREY, Status.WHITE, Status.BLURRED)


def _survey(path: str, dataset: Dataset) -> Survey | None:
    with contextlib.suppress(InputError):
        survey = read_stored(survey_path(path), Survey)
        return survey if survey and survey.crc32 == dataset.checksums.get(path) else None
    return None


def _deviations(values: NDArray[np.float64], least: float) -> NDArray[np.float64]:
    """NaN stands for unknown, and gives 0."""
    known = values[np.isfinite(values)]
    if not len(known):
        return np.zeros(len(values))
    spread = _DEVIATIONS_PER_MAD * np.median(abs(known - np.median(known)))
    return np.asarray(np.nan_to_num((values - np.median(known)) / max(float(spread), least)))


def _oddities(counts: Sequence[Mapping[str, int]]) -> dict[str, NDArray[np.float64]]:
    """Returns by how many deviations each slide is odd, in each way."""
    table = {
        status: np.array([each.get(status.meaning, 0) for each in counts]) for status in Status
    }
    tiles = _deviations(np.log(table[Status.KEPT].clip(1)), _LEAST_LOG_DEVIATION)
    judged = np.where(
        [len(each) > 1 for each in counts], sum(table.values()) - table[Status.OUTSIDE], np.nan
    )
    shares = {
        f"much {status.meaning}": _deviations(table[status] / judged, _LEAST_SHARE_DEVIATION)
        for status in _FILTERS
    }
    return {"few tiles": -tiles, "many tiles": tiles} | shares


def slides_section(dataset: Dataset, splits: Mapping[str, str]) -> Section:
    paths = [file.path for file in dataset.files]
    surveys = map_inputs(
        lambda path: _survey(path, dataset), paths, is_remote=storage.is_url(dataset.folder)
    )
    counts = [
        survey.counts if survey else {Status.KEPT.meaning: dataset.records.get(path, 0)}
        for path, survey in zip(paths, surveys, strict=True)
    ]
    odd, ranked = _oddities(counts), []
    statuses = [status for status in Status if any(status.meaning in each for each in counts)]
    for at, (file, survey) in enumerate(zip(dataset.files, surveys, strict=True)):
        name, warnings = dataset.name(file), survey.warnings if survey else []
        reasons = [f"{way[0].upper()}{way[1:]}." for way in odd if odd[way][at] > _OUTLIER]
        line: dict[str, Figure | int | float | str] = {
            "": Figure(name, f"data:image/jpeg;base64,{survey.picture}", *survey.size)
            if survey
            else "Cut it again with --force for a picture.",
            "slide": name.removesuffix(".tfrecords"),
        }
        line |= {"split": splits.get(name, "none")} if splits else {}
        for meaning in (status.meaning for status in statuses):
            line[meaning] = counts[at].get(meaning, 0 if survey else "")
        line["stands out by"] = " ".join(reasons + warnings)
        ranked.append(((not reasons, not warnings, -max(each[at] for each in odd.values())), line))
    legend = [
        (status.meaning, STATUS_COLOURS[status]) for status in statuses if status in STATUS_COLOURS
    ]
    legend += (
        [("regions", REGION_COLOUR), ("artifacts", ARTIFACT_COLOUR)]
        if Status.OUTSIDE in statuses
        else []
    )
    note = (
        "The grid's positions, by what became of them. First are the slides that differ most from "
        "the median, in their number of tiles or in the share that a filter drops."
    )
    lines = [line for _, line in sorted(ranked, key=lambda each: each[0])]
    return Section("Slides", note, legend=legend, lines=lines)
