"""Transforms that start a pipeline of your own with what the jobs would write.

Each finds its inputs when it is applied, and workers then read them. They publish nothing, and
any input that a job would reject raises `RecordmillError`.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill import storage
from recordmill.datasets.inputs import Input, blaming, quick_reject
from recordmill.datasets.run import check_rejects
from recordmill.errors import RecordmillError
from recordmill.pairs.convert import Findings, convert_pair
from recordmill.pairs.plan import plan_pairs
from recordmill.proteins.convert import convert_protein
from recordmill.proteins.plan import plan_proteins
from recordmill.reading.promises import find_checked
from recordmill.schemas.config import absolute_path
from recordmill.schemas.pairs import Pair, PairsConfig
from recordmill.schemas.proteins import Protein, ProteinsConfig
from recordmill.schemas.reading import ReadLimits
from recordmill.schemas.tiles import TilesConfig
from recordmill.slides.cutting import Share, no_tiles, share_tiles
from recordmill.slides.grid import scale_remark
from recordmill.slides.plan import find_slides, shares_of
from recordmill.slides.slide import open_slide
from recordmill.tfrecord.scan import Scanner
from recordmill.transforms.base import Collection, Transform

__all__ = ["ReadPairs", "ReadProteins", "ReadRecords", "ReadTiles"]

_LOG = logging.getLogger(__name__)
_logged: set[str] = set()


def _log(notes: Iterable[str]) -> None:
    """These transforms have no summary to put a note in."""
    for note in notes:
        _LOG.warning("%s", note)


def _log_once(remarks: Iterable[str], name: str) -> None:
    for remark in set(remarks) - _logged:
        _logged.add(remark)
        _log([f"{remark} The first is {name}."])


@dataclass
class ReadRecords(Transform):
    """The payloads of any TFRecord files, plain or gzip, with both checksums checked."""

    paths: str | Sequence[str]
    check_manifest: bool = True

    def expand(self, pipeline: Any) -> Collection:
        named = [self.paths] if isinstance(self.paths, str) else self.paths
        found, _ = find_checked(
            [str(absolute_path(path)) for path in named],
            check_manifest=self.check_manifest,
            is_a_list=not isinstance(self.paths, str),
        )
        _log(found.notes)

        def payloads(path: str) -> Iterator[bytes]:
            with storage.open_file(path) as file:
                for _, frames in (scanner := Scanner(path, file, ReadLimits())):
                    yield from frames.payloads()
            _log([f"{path} holds no record."] * (not scanner.records))

        return pipeline | beam.Create([file.path for file in found.files]) | beam.FlatMap(payloads)


@dataclass
class ReadPairs(Transform):
    """`(split, Pair)` for each checked pair. The split is "train", "val" or "test"."""

    config: PairsConfig

    def expand(self, pipeline: Any) -> Collection:
        config = self.config
        plan = plan_pairs(config)
        check_rejects(plan.rejects, plan.inputs, 0)
        splits = [series.stem for series in plan.destination.series]
        pairs = [(splits[unit.series], files) for unit in plan.work.units for files in unit.inputs]
        _log(plan.work.details.notes)

        def convert(split: str, files: Input) -> tuple[str, Pair]:
            pair = convert_pair(files, config, findings := Findings(0))
            _log_once(findings.remarks.found, files.name)
            return split, pair

        return pipeline | beam.Create(pairs) | beam.MapTuple(convert)


@dataclass
class ReadProteins(Transform):
    """A `Protein`, with its labels, for each chain."""

    config: ProteinsConfig

    def expand(self, pipeline: Any) -> Collection:
        plan = plan_proteins(self.config)
        check_rejects(plan.rejects, plan.inputs, 0)
        proteins = [files for unit in plan.work.units for files in unit.inputs]

        def convert(files: Input, config: ProteinsConfig) -> Protein:
            protein, remarks = convert_protein(files, config)
            _log(f"{files.name}: {remark}" for remark in remarks)
            return protein

        return pipeline | beam.Create(proteins) | beam.Map(convert, self.config)


@dataclass
class ReadTiles(Transform):
    """A `Tile` for each grid position that passes the background filters, in no promised order."""

    config: TilesConfig

    def expand(self, pipeline: Any) -> Collection:
        config = self.config
        slides, missing, notes = find_slides(config.slides)
        check_rejects(
            [*missing, *filter(None, map(quick_reject, slides))], len(slides) + len(missing), 0
        )
        _log(notes)

        def cut(share: Share) -> Iterator[Any]:
            count = 0
            with blaming(share.slide.path, [share.slide]), open_slide(share.slide.path) as slide:
                _log_once(filter(None, [scale_remark(slide, config)]), share.slide.path)
                for tile in share_tiles(slide, share, config):
                    count += 1
                    yield tile
            yield beam.pvalue.TaggedOutput("counts", (share.slide.path, count))

        def insist(path: str, count: int) -> None:
            if not count:
                raise RecordmillError(str(reject := no_tiles(path)), [reject])

        tiles, counts = (
            pipeline
            | beam.Create(shares_of(slides))
            | beam.FlatMap(cut).with_outputs("counts", main="tiles")
        )
        counts | beam.CombinePerKey(sum) | beam.MapTuple(insist)
        return tiles
