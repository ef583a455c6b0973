"""A slide's three files: its tiles, their index and its survey. Making them, and reusing them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.checksums import TRUSTED, Checksum, checksum_file, mismatch
from recordmill.dataset.manifests import encode_stored
from recordmill.dataset.parent import Parent
from recordmill.dataset.staging import StagedFile
from recordmill.engine.chunks import write_chunk
from recordmill.engine.result import ByteRange, Chunk, Entry, Result
from recordmill.engine.resume import save_result
from recordmill.engine.reuse import Earlier
from recordmill.engine.run import Run
from recordmill.engine.shuffle import read_in_order
from recordmill.engine.task import Task
from recordmill.formats.files import map_inputs
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.formats.tfrecord.index import build_index
from recordmill.formats.tfrecord.index_files import encode_index, index_path
from recordmill.inputs.input import Input
from recordmill.jobs.tiles.cutting import (
    Observed,
    no_tiles,
)
from recordmill.jobs.tiles.finding import output_name
from recordmill.jobs.tiles.surveys import Overview, count_statuses, make_survey, survey_path
from recordmill.schemas.manifest import FileFormat, OutputFile


class CutSlide(NamedTuple):
    """A finished slide, and where its files lie now."""

    entry: Entry
    """Its stats are its `files`, its regions' `classes`, and its `positions` by their status."""
    tiles: StagedFile
    tile_index: StagedFile
    survey: StagedFile

    @classmethod
    def of(cls, entry: Entry, paths: Sequence[str]) -> "CutSlide":
        files = map(OutputFile.model_validate, entry.stats["files"])
        return cls(entry, *map(StagedFile, paths, files))

    @property
    def files(self) -> tuple[StagedFile, ...]:
        return self.tiles, self.tile_index, self.survey


def _work_paths(tiles_path: str) -> list[str]:
    return [tiles_path, f"{tiles_path}.index", f"{tiles_path}.survey"]


def _documented_paths(slide_name: str, folder: str) -> list[str]:
    path = storage.join(folder, output_name(slide_name))
    return [path, index_path(path, "slideflow"), survey_path(path)]


def _staged(path: str, documented_path: str, kind: FileFormat, data: Bytes) -> StagedFile:
    storage.write_bytes(path, data, durable=True)
    checksum = Checksum()
    checksum.update(data)
    return StagedFile.of(path, storage.split(documented_path)[1], kind, checksum)


class CutParts(NamedTuple):
    """A task's part: all that the parts of one slide have left."""

    tiles: list[Chunk]
    observed: list[Chunk]
    whole: Entry


def slides_to_write(results: Iterable[Result], run: Run) -> Iterator[Task[CutParts]]:
    """Leaves out each slide of which a part has failed. The commit enters its reject."""
    by_slide = defaultdict(list)
    for result in results:
        for name, _ in result.parts:
            by_slide[name].append(result)
    for slide in run.whole_plan().inputs:
        parts = sorted(by_slide[slide.name], key=lambda part: part.order)
        whole = Result.total(parts).whole_inputs().get(slide.name)
        if isinstance(whole, Entry):
            tiles = [chunk for part in parts for chunk in part.chunks[1:]]
            observed = [part.chunks[0] for part in parts]
            yield Task([slide], part=CutParts(tiles, observed, whole), key="slide")


def _write_files(
    task: Task[CutParts], overview: Overview, statuses: NDArray[np.uint8], run: Run, result: Result
) -> None:
    (slide,), parts = task.inputs, task.part
    chunk = write_chunk(task.order, (frames.data for frames in read_in_order(parts.tiles)), run)
    storage.sync(chunk.path)
    index = build_index(chunk.path, TRUSTED, with_locations=True)
    tiles = StagedFile.of(chunk.path, output_name(slide.name), "tfrecord", chunk.stored, len(index))
    survey = make_survey(overview, statuses, tiles.file.crc32)
    paths = _work_paths(tiles.path)
    documented = _documented_paths(slide.name, run.destination.folder)
    files = [
        tiles,
        _staged(paths[1], documented[1], "index", encode_index(index, "slideflow")),
        _staged(paths[2], documented[2], "json", encode_stored(survey)),
    ]
    # As chunks, they outlive a run that fails.
    for each in files:
        result.chunks.append(Chunk(0, each.path, Checksum(each.file.bytes, each.file.crc32)))

    stats = {
        "files": [each.file.model_dump(exclude_defaults=True) for each in files],
        "classes": sorted(overview.classes),
        "positions": survey.counts,
    }
    warnings = [
        (text, f"{slide.name} ({regions})" if regions else slide.name)
        for text, regions in overview.warnings
    ]
    whole_file = ByteRange(tiles.path, 0, len(index), 0, tiles.file.bytes, tiles.file.crc32)
    entry = Entry(parts.whole.records, warnings, stats, [whole_file], slide.fingerprint())
    entry.is_reused = parts.whole.is_reused
    result.enter(slide.name, entry)
    _add_files(slide, CutSlide(entry, *files), result)


def write_slide(task: Task[CutParts], run: Run, result: Result) -> None:
    run.require_current()
    (slide,), parts = task.inputs, task.part
    observed = list(map(Observed.read, parts.observed))
    statuses = functools.reduce(np.bitwise_or, map(Observed.status_grid, observed))
    if not parts.tiles:
        result.reject(
            slide.name, no_tiles(slide.path, count_statuses(statuses), observed[0].is_dark)
        )
        return
    assert observed[0].overview
    _write_files(task, observed[0].overview, statuses, run, result)
    save_result("slide", task, run, result)
    for chunk in (*parts.tiles, *parts.observed):
        run.release(chunk.path)


def written_counts(result: Result) -> dict[str, int]:
    """For the runner's metrics."""
    tiles = [staged.file for staged in result.files if staged.file.input]
    return {
        "records": sum(file.records for file in tiles),
        "bytes": sum(file.bytes for file in tiles),
    }


def _is_intact(staged: StagedFile, *, reads_all: bool) -> bool:
    present = storage.stat(staged.path)
    if mismatch(staged.path, present and present.size, staged.file):
        return False
    return not reads_all or checksum_file(staged.path).crc32 == staged.file.crc32


def finished_slides(parent: Parent, earlier: Earlier) -> dict[str, CutSlide]:
    """Returns, by name, the slides that the last version or a stopped run has as they should be.

    The last version's tiles are not read. A stopped run's are, since nothing vouches for them.
    """
    folder, candidates = parent.destination.folder, []
    for name, entry in earlier.in_chunks.items():
        paths = _work_paths(entry.ranges[0].file.path)
        candidates.append((name, CutSlide.of(entry, paths), True))
    for name, entry in earlier.in_parent.items():
        paths = [parent.output.stored_path(path) for path in _documented_paths(name, folder)]
        candidates.append((name, CutSlide.of(entry, paths), False))

    def is_usable(candidate: tuple[str, CutSlide, bool]) -> bool:
        _, slide, reads_all = candidate
        return all(_is_intact(each, reads_all=reads_all) for each in slide.files)

    usable = map_inputs(is_usable, candidates, is_remote=storage.is_url(folder))
    return {name: slide for name, slide, _ in itertools.compress(candidates, usable)}


def _add_files(slide: Input, cut: CutSlide, result: Result) -> None:
    """Makes its files part of the version to come."""
    path = cut.tiles.path
    result.places[path] = [(cut.tiles.file.name, 0, 0)]
    file = cut.tiles.file.model_copy(update={"input": slide.name, "split": slide.split})
    result.files += [StagedFile(path, file), cut.tile_index]
    result.own_files.append(cut.survey)


def keep_slide(slide: Input, cut: CutSlide, result: Result) -> None:
    whole_file = cut.entry.ranges[0]._replace(file=cut.tiles.path)
    result.enter(slide.name, replace(cut.entry, ranges=[whole_file]))
    _add_files(slide, cut, result)
