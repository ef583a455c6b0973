"""Transforms that start a pipeline of your own with what the jobs would write.

Each finds its inputs when it is applied, and workers then read them. They publish nothing, and
any input that a job would reject raises `RecordmillError`.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import apache_beam as beam
from apache_beam.transforms.combiners import ToList

from recordmill import storage
from recordmill.engine.job import Decoder, load_job
from recordmill.engine.plan import Plan
from recordmill.engine.planning import arrange_here
from recordmill.engine.result import Entry, Result
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.inputs.input import Input
from recordmill.inputs.listing import quick_reject
from recordmill.inputs.log import check_rejects
from recordmill.jobs.masks.meanings import MaskValues, refuse_unlike_masks
from recordmill.jobs.pairs.convert import PairStats, all_mask_values, read_pair
from recordmill.jobs.pairs.plan import find_pairs
from recordmill.jobs.proteins.convert import read_protein
from recordmill.jobs.proteins.plan import find_proteins
from recordmill.jobs.tiles.cohort import find_cohort
from recordmill.jobs.tiles.cutting import no_tiles, open_grid, tiles_of_part
from recordmill.jobs.tiles.grid import Status
from recordmill.jobs.tiles.plan import slide_parts
from recordmill.jobs.tiles.surveys import count_statuses
from recordmill.reading.choosing import Decoding, choose_files
from recordmill.reading.stored import StoredFile
from recordmill.schemas.config import JobConfig, PathLike
from recordmill.schemas.pairs import PairsConfig
from recordmill.schemas.proteins import ProteinsConfig
from recordmill.schemas.reading import ReadLimits
from recordmill.schemas.tiles import TilesConfig
from recordmill.transforms.base import Transform, count

__all__ = ["ReadPairs", "ReadProteins", "ReadRecords", "ReadTiles"]

_LOG = logging.getLogger(__name__)
_logged: set[str] = set()


def _log(notes: Iterable[str]) -> None:
    """These transforms have no summary to put a note in."""
    for note in notes:
        _LOG.warning("%s", note)


def _log_once(warnings: Iterable[str], name: str) -> None:
    for warning in set(warnings) - _logged:
        _logged.add(warning)
        _log([f"{warning} The first is {name}."])


def _records_of(file: StoredFile, decode: Decoder | None) -> Iterator[Any]:
    with storage.open_file(file.locate()) as opened:
        scanner = Scanner(file.named.path, opened, ReadLimits())
        for _, frames in scanner:
            yield from map(decode, frames.payloads()) if decode else frames.payloads()
    _log([f"{file.named.path} holds no record."] if not scanner.records else [])


@dataclass
class ReadRecords(Transform):
    """The records of any TFRecord files, plain or gzip, with both checksums checked.

    `split`, `version` and `decode` are as for `RecordReader`. Without `decode` they are payloads.
    """

    paths: PathLike | Sequence[PathLike]
    check_manifest: bool = True
    _: KW_ONLY
    split: str | None = None
    version: int | None = None
    decode: Decoding = None

    def expand(self, pipeline: Any) -> Any:
        chosen = choose_files(
            self.paths, self.split, None, self.version, self.decode, self.check_manifest
        )
        _log(chosen.notes)
        return pipeline | beam.Create(chosen.files) | beam.FlatMap(_records_of, chosen.decode)


Read = Callable[[Input, Any, Entry], Any]
_STATS = "stats"


class _Read(beam.DoFn):
    """Yields each input's record, and apart from those its stats."""

    def __init__(self, read: Read, config: JobConfig) -> None:
        self.read, self.config = read, config

    def process(self, each: Input) -> Iterator[Any]:
        entry = Entry()
        with blaming(each.path, each.files):
            record = self.read(each, self.config, entry)
        _log_once((text for text, _ in entry.warnings), each.name)
        count(inputs=1, records=1)
        yield (each.split, record) if each.split else record
        yield beam.pvalue.TaggedOutput(_STATS, (each.files[-1].path, entry.stats))


def _read_each(pipeline: Any, plan: Plan[Any], read: Read) -> tuple[Any, Any]:
    """Returns the records, and each input's last file with its stats."""
    check_rejects(plan.result.rejects, plan.count, 0)
    _log(plan.result.notes)
    reading = beam.ParDo(_Read(read, plan.config)).with_outputs(_STATS, main="records")
    outputs = pipeline | beam.Create(plan.inputs) | reading
    return outputs.records, outputs[_STATS]


def _check_masks(stats: Iterable[tuple[str, Any]], config: PairsConfig) -> None:
    masks = [(path, MaskValues(*PairStats(*own).values)) for path, own in stats]
    masks.sort(key=lambda mask: mask[0])
    refuse_unlike_masks(masks, lambda path: all_mask_values(path, config))


@dataclass
class ReadPairs(Transform):
    """`(split, Pair)` for each checked pair. The split is "train", "val" or "test"."""

    config: PairsConfig

    def expand(self, pipeline: Any) -> Any:
        found = find_pairs(self.config)
        found.job = load_job(self.config.job)
        plan = arrange_here(found)
        read = functools.partial(read_pair, channels=plan.context)
        pairs, stats = _read_each(pipeline, plan, read)
        if not self.config.class_ids:
            stats | "All masks" >> ToList() | "Compare" >> beam.Map(_check_masks, self.config)
        return pairs


@dataclass
class ReadProteins(Transform):
    """A `Protein`, with its labels, for each chain. With splits, it is `(split, Protein)`."""

    config: ProteinsConfig

    def expand(self, pipeline: Any) -> Any:
        proteins, _ = _read_each(pipeline, find_proteins(self.config), read_protein)
        return proteins


@dataclass
class ReadTiles(Transform):
    """A `Tile` for each grid position that passes the filters, in no promised order.

    With splits, it is `(split, Tile)`.
    """

    config: TilesConfig

    def expand(self, pipeline: Any) -> Any:
        config = self.config
        result = Result()
        slides = find_cohort(config, result).slides
        empty = filter(None, (quick_reject(file) for slide in slides for file in slide.files))
        check_rejects([*result.rejects, *empty], len(slides) + len(result.rejects), 0)
        _log(result.notes)

        def cut(task: Task) -> Iterator[Any]:
            (each,), tiles = task.inputs, 0
            with blaming(each.path, each.files), open_grid(each, config) as grid:
                _log_once((text for text, _ in grid.warnings()), each.path)
                statuses = grid.new_statuses()
                for tile in tiles_of_part(grid, task.part, statuses):
                    tiles += 1
                    yield (each.split, tile) if each.split else tile
            counts = Counter(count_statuses(statuses[statuses > 0]) | {Status.KEPT.meaning: tiles})
            yield beam.pvalue.TaggedOutput("counts", (each.path, counts))

        def insist(path: str, counts: Counter[str]) -> None:
            if not counts[Status.KEPT.meaning]:
                raise RecordmillError(str(reject := no_tiles(path, +counts)), [reject])

        tiles, counts = (
            pipeline
            | beam.Create(slide_parts(slides, config))
            | beam.FlatMap(cut).with_outputs("counts", main="tiles")
        )
        counts | beam.CombinePerKey(lambda shares: sum(shares, Counter())) | beam.MapTuple(insist)
        return tiles
