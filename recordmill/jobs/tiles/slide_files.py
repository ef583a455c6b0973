"""A slide's three files: its tiles, their index and its survey. Making them, and reusing them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recordmill.dataset.checksums import TRUSTED, Checksum, checksum_file, mismatch
from recordmill.dataset.documents import encode_document
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.entries import Entry, Part, Span
from recordmill.engine.history import History
from recordmill.engine.plan import Plan
from recordmill.engine.resume import resumable
from recordmill.engine.reuse import Reusable
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.errors import Reject
from recordmill.formats import storage
from recordmill.formats.files import map_inputs
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.formats.tfrecord.index import build_index
from recordmill.formats.tfrecord.index_files import encode_index, index_path
from recordmill.jobs.tiles.cutting import Cut, cut_share, merge_cuts, merged_fates, no_tiles
from recordmill.jobs.tiles.finding import output_name
from recordmill.jobs.tiles.surveys import count_fates, make_survey, survey_path
from recordmill.schemas.manifest import FileFormat, OutputFile
from recordmill.schemas.tiles import TilesConfig


class CutSlide(NamedTuple):
    """A finished slide, and where its files lie now."""

    entry: Entry
    """Its facts are its `files`, its regions' `classes`, and its `positions` by their fate."""
    tiles: StagedFile
    tile_index: StagedFile
    survey: StagedFile

    @classmethod
    def of(cls, entry: Entry, paths: Sequence[str]) -> "CutSlide":
        files = map(OutputFile.model_validate, entry.facts["files"])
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


def _write_files(unit: Unit, run: Run, tally: Tally) -> None:
    """The unit's part is the slide's cuts."""
    (slide,), cuts = unit.inputs, unit.part
    tiles = merge_cuts(slide, cuts, run)
    index = build_index(tiles.path, TRUSTED, with_locations=True)
    overview = cuts[0].overview
    survey = make_survey(overview, merged_fates(cuts), tiles.file.crc32)
    paths, documented = (
        _work_paths(tiles.path),
        _documented_paths(slide.name, run.destination.folder),
    )
    files = [
        tiles,
        _staged(paths[1], documented[1], "index", encode_index(index, "slideflow")),
        _staged(paths[2], documented[2], "json", encode_document(survey)),
    ]
    # As parts, they outlive a run that fails.
    tally.parts += [
        Part(0, each.path, Checksum(each.file.bytes, each.file.crc32)) for each in files
    ]

    facts = {
        "files": [each.file.model_dump(exclude_defaults=True) for each in files],
        "classes": sorted(overview.classes),
        "positions": survey.counts,
    }
    remarks = [
        (text, f"{slide.name} ({regions})" if regions else slide.name)
        for text, regions in overview.remarks
    ]
    span = Span(tiles.path, 0, tiles.file.records, 0, tiles.file.bytes, tiles.file.crc32)
    tally.enter(slide, Entry(tiles.file.records, remarks, facts, [span]))


def merge_shares(slide: Input, count: int, run: Run, tally: Tally) -> CutSlide | Reject:
    """For a slide whose shares have all been cut. Safe to repeat."""
    run.require_current()
    cuts: list[Any] = [run.get(_share_name(slide, number)) for number in range(count)]
    rejects = [each for each in cuts if isinstance(each, Reject)]
    result: CutSlide | Reject
    if rejects:
        result = min(rejects)
    elif not any(cut.records for cut in cuts):
        result = no_tiles(slide.path, count_fates(merged_fates(cuts)), cuts[0].is_dark)
    else:
        written = Tally()
        resumable(_write_files)(Unit([slide], part=cuts), run, written)
        tally.digests += written.digests
        entry = written.entries[slide.name]
        result = CutSlide.of(entry, _work_paths(entry.spans[0].file))
    for cut in cuts:
        if isinstance(cut, Cut) and cut.path:
            run.release(cut.path)
    return result


def _share_name(slide: Input, number: int) -> str:
    return f"slide{slide.number}/{number}"


def cut_and_merge(unit: Unit, run: Run, tally: Tally) -> None:
    """Cuts one share. Whoever finishes a slide's last share merges them. Safe to repeat.

    On a cluster two may do that, so the result is a finding, of which only the first stands.
    """
    (slide,), share, seen = unit.inputs, unit.part, Tally()
    with seen.attempt(slide):
        cut = cut_share(slide, share, run)
    run.put(_share_name(slide, share.number), seen.rejects[0] if seen.rejects else cut)
    tally.findings["shares", slide.number] = share.of
    is_last = all(run.has(_share_name(slide, number)) for number in reversed(range(share.of)))
    if is_last and run.claim(f"slide{slide.number}.claim"):
        tally.findings["result", slide.number] = merge_shares(slide, share.of, run, tally)


def _is_intact(staged: StagedFile, *, reads_all: bool) -> bool:
    present = storage.stat(staged.path)
    if mismatch(staged.path, present and present.size, staged.file):
        return False
    return not reads_all or checksum_file(staged.path).crc32 == staged.file.crc32


def finished_slides(plan: Plan[TilesConfig], scratch: str) -> dict[str, CutSlide]:
    """Returns, by name, the slides that the last version or a stopped run has as they should be.

    The last version's tiles are not read. A stopped run's are, since nothing vouches for them.
    """
    history = History(plan.destination)
    reusable = Reusable(plan, history, scratch)
    candidates = []
    for name, entry in reusable.in_stopped_work().items():
        paths = _work_paths(entry.spans[0].file.path)
        candidates.append((name, CutSlide.of(entry, paths), True))
    for name, entry in reusable.in_parent().items():
        documented = _documented_paths(name, plan.destination.folder)
        paths = [history.output.stored_path(path) for path in documented]
        candidates.append((name, CutSlide.of(entry, paths), False))

    def is_usable(candidate: tuple[str, CutSlide, bool]) -> bool:
        _, slide, reads_all = candidate
        return all(_is_intact(each, reads_all=reads_all) for each in slide.files)

    usable = map_inputs(is_usable, candidates, is_remote=storage.is_url(plan.destination.folder))
    return {
        name: slide for (name, slide, _), is_so in zip(candidates, usable, strict=True) if is_so
    }


def enter_slide(plan: Plan[TilesConfig], slide: Input, cut: CutSlide) -> None:
    """Makes its files part of the version to come."""
    books, path = plan.tally, cut.tiles.path
    books.enter(slide, replace(cut.entry, spans=[cut.entry.spans[0]._replace(file=path)]))
    books.places[path] = [(cut.tiles.file.name, 0, 0)]
    file = cut.tiles.file.model_copy(update={"input": slide.name, "split": slide.split})
    books.files += [StagedFile(path, file), cut.tile_index]
    plan.own_files.append(cut.survey)
