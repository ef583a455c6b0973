"""From two folders to tasks of work."""

from collections import defaultdict
from dataclasses import replace

from recordmill import storage
from recordmill.dataset.checksums import TRUSTED
from recordmill.dataset.layout import Destination, Series
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import (
    input_cost,
    split_destination,
    split_details,
    split_tasks,
)
from recordmill.errors import as_text, some_of
from recordmill.formats import images
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.inputs.input import Input
from recordmill.inputs.listing import link_notes, quick_reject
from recordmill.inputs.samples import refuse_kept, table_files, with_samples
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.inputs.splits.twins import own_files
from recordmill.jobs.annotated.class_masks import mask_dtype
from recordmill.jobs.annotated.finding import Annotated, find_annotated, image_file, images_in
from recordmill.jobs.masks.channels import Channels, common_channels
from recordmill.jobs.masks.finding import pair_files, with_links
from recordmill.jobs.masks.pairing import NameFlags
from recordmill.jobs.pairs.convert import TOO_LARGE
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.pairs import Pair, PairsConfig
from recordmill.storage import FileInfo

_BYTES_PER_WORKER = 32 << 20
_RECORD_OVERHEAD = 110
_MOST_ORPHANS = 1000


def splits_in_records(destination: Destination, manifest: Manifest) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = defaultdict(list)
    for file in manifest.files:
        path = destination.path(file.name)
        with storage.open_file(path) as opened:
            for _, frames in Scanner(path, opened, TRUSTED):
                names = (Pair.decode(payload).image_filename for payload in frames.payloads())
                splits[file.name.partition("-")[0]] += names
    return splits


def _listed(config: PairsConfig, result: Result) -> tuple[list[Input], list[FileInfo]]:
    mask_dir = config.mask_dir or config.image_dir
    tree = storage.walk(config.image_dir)
    image_files = tree.files
    mask_files = with_links(
        tree if mask_dir == config.image_dir else storage.walk(mask_dir), mask_dir
    )
    flags = NameFlags(*(getattr(config, name) for name in NameFlags._fields))
    pairing = pair_files(flags, image_files, mask_files, config.max_rejects, result)
    files = [image_files[image] for image in pairing.rejected]
    files += [mask_files[mask] for mask in pairing.orphans]
    pairs = []
    result.notes += link_notes(tree)
    # Taking them out frees their names as the inputs are made. No two images share a mask here.
    while pairing.masks:
        name, mask_name = pairing.masks.popitem()
        image = image_files[name]
        mask = mask_files.pop(mask_name)
        files += image, mask
        room = MAX_RECORD_BYTES - image.size
        reject = quick_reject(image, MAX_RECORD_BYTES) or quick_reject(mask, room)
        if reject:
            is_large = image.size + mask.size > MAX_RECORD_BYTES
            result.reject(as_text(name), replace(reject, remedy=TOO_LARGE) if is_large else reject)
        else:
            pairs.append(Input(name, (image, mask)))
    pairs.reverse()
    if len(pairing.orphans) > 3:
        result.tables["orphans"] = [
            {"mask without an image": some_of([name])} for name in pairing.orphans[:_MOST_ORPHANS]
        ]
    return pairs, files


def _annotated(config: PairsConfig, parent: Parent, result: Result) -> Annotated:
    is_chosen = "image_suffix" in config.model_fields_set
    suffixes = [config.image_suffix] if is_chosen else images.SUFFIXES
    listed = images_in(config.image_dir, suffixes, config.image_glob, result)
    return find_annotated(listed, config.image_dir, config, parent, result)


def find_pairs(config: PairsConfig) -> Plan[PairsConfig]:
    parent = Parent(split_destination(config.output_dir, config, ()), splits_in_records)
    result, layout, memo = Result(), {}, {}
    if config.annotations:
        found = _annotated(config, parent, result)
        pairs, files, layout, memo = found.inputs, found.files, found.layout, found.classes.memo
        config = found.for_masks(config)
    else:
        pairs, files = _listed(config, result)
    refuse_kept(config, Pair._fields)
    files += table_files(config)
    pairs, classes, _ = with_samples(pairs, config.image_dir, config, parent, result)
    content_of = image_file if config.annotations else own_files
    pairs = split_inputs(
        pairs, config, parent, result, "pairs", content_of=content_of, layout=layout
    )
    count = len(pairs) + len(result.rejects)
    splits = dict.fromkeys(each.split for each in pairs)
    series = [Series(split, shards=config.shards) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    workers = sum(map(input_cost, pairs)) // _BYTES_PER_WORKER
    return Plan(
        config,
        destination,
        files,
        pairs,
        count,
        result,
        workers=workers,
        classes=classes,
        memo=memo,
    )


def arrange_pairs(plan: Plan[PairsConfig], stats: Stats) -> None:
    """The estimate takes each file at its present size. Files are decoded only by a run."""
    plan.context = channels = common_channels(stats)
    if channels != Channels():
        plan.conditions = str(channels.in_records)
    if plan.config.annotations:
        plan.conditions += f"outlines as {mask_dtype(plan.config.class_names)}"
    plan.tasks = split_tasks(plan)
    size = sum(each.size + 2 * len(each.name) + _RECORD_OVERHEAD for each in plan.inputs)
    size += sum(len(each.extra) for each in plan.inputs)
    details = split_details(plan, plan.inputs, "pairs")
    plan.estimate = Estimate(len(plan.inputs), size, details=details)
