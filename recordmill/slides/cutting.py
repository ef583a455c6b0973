"""Cutting a slide in shares, and merging them into its file.

Each share is sorted by the tiles' place in the final order, so merging reads every part once, from
start to end, and the result does not depend on the number of shares.
"""

import hashlib
import heapq
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from recordmill import storage
from recordmill.datasets import each_alone
from recordmill.datasets.checksums import TRUSTED, Checksum, ends_crc32
from recordmill.datasets.inputs import blaming, stat_input
from recordmill.datasets.layout import Destination, receipt_path
from recordmill.datasets.ledger import Remarks
from recordmill.datasets.outputs import outputs_in
from recordmill.datasets.published import fingerprint
from recordmill.datasets.run import Run
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.reading.index import build_index
from recordmill.reading.index_files import encode_index, existing_indexes, format_of
from recordmill.reading.locations import tile_locations
from recordmill.reading.slideflow import (
    SLIDEFLOW_MANIFEST,
    UNFINISHED_SUFFIX,
    read_slideflow_manifest,
)
from recordmill.schemas.manifest import OutputFile, Receipt
from recordmill.schemas.tiles import Tile, TilesConfig
from recordmill.slides.grid import Grid, scale_remark
from recordmill.slides.slide import Slide, open_slide, slide_stem
from recordmill.storage import FileInfo
from recordmill.tfrecord.framing import frame_records
from recordmill.tfrecord.scan import Scanner

REVISION = 2
_DARK = 60


@dataclass(frozen=True)
class Share:
    """Every `count`-th block of a slide, so that all shares have about as much tissue."""

    slide: FileInfo
    number: int
    count: int


@dataclass(frozen=True)
class Part:
    share: Share
    path: str | None
    records: int
    remark: str | None = None
    is_dark: bool = False


def output_name(slide_path: str) -> str:
    return f"{slide_stem(slide_path)}.tfrecords"


def tile_settings(config: TilesConfig) -> dict[str, Any]:
    """Returns what decides one slide's file."""
    settings = config.model_copy(update={"slides": ()}).settings()
    ignored = ("slides", "output_dir", "max_pixels", "max_tiles")
    return {name: value for name, value in settings.items() if name not in ignored}


def _place(x: int, y: int, slide_path: str, config: TilesConfig) -> tuple[bytes, int, int]:
    name = f"{config.seed}:{x}:{y}:{storage.split(slide_path)[1]}".encode()
    return hashlib.blake2b(name, digest_size=8).digest() if config.shuffle else b"", y, x


def share_tiles(slide: Slide, share: Share, config: TilesConfig) -> Iterator[Tile]:
    grid = Grid.of(slide, config)
    for block in itertools.islice(grid.blocks(), share.number, None, share.count):
        yield from grid.tiles(block)


def cut_share(share: Share, config: TilesConfig, run: Run) -> Part | Reject:
    places = []
    temp_folder = run.events.path and os.path.dirname(run.events.path)
    try:
        with (
            tempfile.TemporaryFile() as spool,
            blaming(share.slide.path, [share.slide]),
            open_slide(share.slide.path, temp_folder) as slide,
        ):
            for tile in share_tiles(slide, share, config):
                place, offset = _place(tile.loc_x, tile.loc_y, slide.path, config), spool.tell()
                places.append((place, offset, spool.write(frame_records([tile.encode()]).data)))
            if not places:
                corner = slide.read_level(0, 0, len(slide.downsamples) - 1, (16, 16)).convert("L")
                return Part(share, None, 0, is_dark=corner.resize((1, 1)).tobytes()[0] < _DARK)
            with storage.create(path := run.new_scratch_path()) as part:
                for _, offset, size in sorted(places):
                    spool.seek(offset)
                    part.write(spool.read(size))
            return Part(share, path, len(places), scale_remark(slide, config))
    except InputError as error:
        return error.reject
    finally:
        run.events.advance(
            "Cutting",
            share.slide.size // share.count + (share.number < share.slide.size % share.count),
        )


def _placed_frames(
    part: Part, config: TilesConfig
) -> Iterator[tuple[tuple[bytes, int, int], bytes]]:
    with storage.open_file(path := part.path or "") as file:
        for _, frames in Scanner(path, file, TRUSTED):
            found, edges = (
                tile_locations(frames) or [],
                itertools.pairwise([0, *frames.ends.tolist()]),
            )
            for x, y, (start, end) in zip(found[::2], found[1::2], edges, strict=True):
                yield _place(x, y, part.share.slide.path, config), bytes(frames.data[start:end])


def no_tiles(path: str, is_dark: bool = False) -> Reject:
    if is_dark:
        reason = "the background filters drop every tile. It is dark, as a fluorescence slide is."
        return Reject(path, reason, "Pass --grayspace_fraction 1, since black counts as grey.")
    remedy = "If it has tissue, raise --grayspace_fraction or --whitespace_fraction; 1 is off."
    return Reject(path, "the background filters drop every tile.", remedy)


def publish_slide(
    results: Iterable[Part | Reject], config: TilesConfig, run: Run
) -> list[Receipt | Reject | Remarks]:
    """Merges one slide's parts and publishes its file. Safe to repeat."""
    everything = list(results)
    if rejects := [each for each in everything if isinstance(each, Reject)]:
        return [min(rejects)]
    parts = [each for each in everything if isinstance(each, Part)]
    slide, due = parts[0].share.slide, sum(part.records for part in parts)
    if not due:
        return [no_tiles(slide.path, any(part.is_dark for part in parts))]
    records, checksum = 0, Checksum()
    with storage.create(staged := run.new_staging_path(), durable=True) as file:
        for _, frame in heapq.merge(*(_placed_frames(part, config) for part in parts if part.path)):
            file.write(frame)
            checksum.update(frame)
            records += 1
    if (records, len(parts)) != (due, parts[0].share.count):
        raise RecordmillError(
            f"{slide.path}: the books do not balance. Please report this as a bug."
        )
    entry = OutputFile(
        name=output_name(slide.path),
        format="tfrecord",
        records=records,
        bytes=checksum.size,
        crc32=checksum.crc32,
        ends_crc32=ends_crc32(staged, checksum.size),
    )
    receipt = Receipt(
        job=config.job,
        revision=REVISION,
        config=tile_settings(config),
        fingerprint=fingerprint([slide]),
        file=entry,
        is_ours=True,
    )
    _replace(staged, receipt, run)
    for used in filter(None, (part.path for part in parts)):
        run.release(used)
    remarks = Remarks()
    for remark in {part.remark for part in parts if part.remark}:
        remarks.add(remark, storage.split(slide.path)[1])
    return [receipt, remarks]


def _replace(staged: str, receipt: Receipt, run: Run) -> None:
    """Slideflow trusts any index that it finds, so the old ones go before the file changes."""
    path = run.destination.path(receipt.file.name)
    # After a kill, this makes the file ours, but not fit to read.
    each_alone.write_receipt(path, receipt.model_copy(update={"fingerprint": ""}), run)
    indexes = {index: format_of(index) for index in existing_indexes(path)}
    for index in indexes:
        storage.remove(receipt_path(index))
        storage.remove(index)
    storage.move(staged, path)
    storage.remove(path.removesuffix(".tfrecords") + UNFINISHED_SUFFIX)
    storage.sync(run.destination.folder)
    rebuilt = build_index(path, TRUSTED, with_locations=True) if indexes else None
    for index, index_format in indexes.items():
        if rebuilt is not None and index_format:
            data = encode_index(rebuilt, index_format)
            each_alone.publish(
                index, data, len(rebuilt), {"format": index_format}, stat_input(path), run
            )
    each_alone.write_receipt(path, receipt, run)


def tile_receipts(destination: Destination) -> dict[str, Receipt]:
    """Returns them by their file's name, whether or not that is there."""
    outputs = outputs_in(destination.folder, lambda path: path.endswith(".tfrecords"))
    return {
        each.document.file.name: each.document
        for each in outputs
        if isinstance(each.document, Receipt)
    }


def slideflow_totals(destination: Destination, receipts: dict[str, Receipt]) -> dict[str, Any]:
    """Counts each file that has our receipt, and keeps other tools' entries."""
    known, totals = read_slideflow_manifest(destination.folder, is_ours=bool(receipts)), {}
    for file in sorted(storage.list_files(destination.folder)):
        name = storage.split(file.path)[1]
        if name in receipts and receipts[name].file.bytes == file.size:
            totals[name] = {"total": receipts[name].file.records}
        elif name in known:
            totals[name] = known[name]
    return totals


def write_slideflow_manifest(run: Run) -> None:
    """Also forgets the files that users have deleted."""
    destination = run.destination
    receipts = tile_receipts(destination)
    totals, path = slideflow_totals(destination, receipts), destination.path(SLIDEFLOW_MANIFEST)
    if totals or storage.stat(path):
        each_alone.write_synced(path, json.dumps(totals, indent=1).encode(), run)
    for name in receipts:
        if name not in totals and not storage.stat(destination.path(name)):
            storage.remove(receipt_path(destination.path(name)))
