"""From files to units of work, and from the results to the manifest."""

from collections.abc import Iterator
from typing import NamedTuple

from recordmill.engine import mixing
from recordmill.engine.books import Tally
from recordmill.engine.job import Findings
from recordmill.engine.layout import named_destination
from recordmill.engine.outputs import read_output
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit, runs_of
from recordmill.errors import RecordmillError, some_of
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.gzip_blocks import deflate_block
from recordmill.jobs.repack.census import BYTES_PER_FILE, Stretch, settle_census
from recordmill.jobs.repack.choosing import Fates
from recordmill.jobs.repack.groups import Division, divide
from recordmill.reading.contents import Contents
from recordmill.reading.described import described_features
from recordmill.reading.paths import shard_problems
from recordmill.reading.promises import find_usable
from recordmill.schemas.manifest import Details, Receipt, Row
from recordmill.schemas.repack import RepackConfig

_BYTES_PER_WORKER = 100 << 20
_SAMPLED_STRETCHES = 8


class Totals(NamedTuple):
    """What every worker knows."""

    records: int
    bytes: int
    division: Division | None


def find_files(config: RepackConfig) -> Plan[RepackConfig]:
    destination = named_destination(config, config.is_gzip, config.splits)
    found, rejects = find_usable(config.paths, config, "repacks")
    # The output may lie within a folder that is to be repacked.
    ours = read_output(destination.folder, destination.name).paths - found.named
    files = [each for each in found.files if each.path not in ours] or found.files
    tally = Tally(rejects=rejects, rejected=[each.path for each in rejects], notes=found.remarks())
    if len(once := list(dict.fromkeys(files))) < len(files):
        tally.notes.append("Files that were named more than once are read once.")
    paths, folder = [each.path for each in once], destination.folder
    tally.notes += map(str, shard_problems(paths + tally.rejected, found))
    if found.sweeps(destination.path("x")) or folder in {storage.split(e)[0] for e in paths}:
        tally.notes.append(
            "The output lies among its inputs, so whatever reads that whole folder finds each "
            "record twice."
        )
    if not once:
        raise RecordmillError("There is nothing to repack.", rejects)
    inputs = [Input(each.path, (each,), number) for number, each in enumerate(once)]
    plan = Plan(config, destination, once, inputs, len(once) + len(rejects), tally)
    is_slow = config.is_gzip or config.chooses or any(each.path.endswith(".gz") for each in once)
    plan.workers = sum(each.size for each in once) * (4 if is_slow else 1) // _BYTES_PER_WORKER
    plan.shared_files = once
    return plan


def units_of(plan: Plan[RepackConfig]) -> Iterator[Unit]:
    # So that a unit fills one spill, and does not start a second.
    budget = mixing.held_bytes(plan.context.bytes) * 0.7
    for some in runs_of(plan.for_review, lambda e: e.end - e.start + BYTES_PER_FILE, budget):
        yield Unit(part=some, size=sum(each.records for each in some))


def _carry_description(plan: Plan[RepackConfig]) -> None:
    """The records stay what they were, so their readers need what the inputs' manifests say."""
    rejected = set(plan.tally.rejected)
    files = [each.files[0] for each in plan.inputs if each.name not in rejected]
    contents = Contents.of_files("", files, plan.config)
    if len(splits := list(filter(None, contents.splits))) > 1:
        plan.tally.notes.append(
            f"The inputs' splits {some_of(splits, 12)} are merged. To keep them apart, repack each "
            "on its own."
        )
    if reason := contents.discord():
        plan.tally.notes.append(f"The inputs are merged, although {reason}.")
    plan.features = described_features(contents.outputs)
    if len(contents.main().files) == len(files) and (plan.features or contents.job):
        (name, *_) = (each.document.records_by for each in contents.outputs if each.document)
        is_quick = all(isinstance(each.document, Receipt) for each in contents.outputs)
        forms = {e.key: e.image for e in contents.members.values() if e.image} if is_quick else {}
        plan.records_of, plan.classes = name, contents.classes
        plan.images = forms or contents.stated_images
        plan.value_names = contents.value_names


def _gzip_share(stretches: list[Stretch], config: RepackConfig) -> float:
    stored, size = 0, 0
    for stretch in stretches[:: -(-len(stretches) // _SAMPLED_STRETCHES)]:
        frames: Frames = next(stretch.read(config))[1]
        stored, size = stored + len(deflate_block(frames.data)), size + len(frames.data)
    return stored / size


def arrange_stretches(plan: Plan[RepackConfig], findings: Findings) -> None:
    config, stretches = plan.config, settle_census(plan, findings)
    plan.check_rejects()
    if not (records := plan.tally.records):
        raise RecordmillError("The files hold no record. Nothing was written.")
    size = sum(each.end - each.start for each in stretches)
    division = divide((each.groups for each in stretches), config) if config.splits else None
    plan.context = Totals(records, size, division)
    plan.for_review = [each._replace(groups=None) for each in stretches]
    plan.units, plan.conditions = units_of(plan), repr(sorted(plan.tally.rejected))
    _carry_description(plan)
    stages = ["Comparing"] * config.chooses + ["Shuffling"] * config.shuffle
    plan.stages = dict.fromkeys([*stages, "Writing", "Joining"], (records, "records"))
    notes = ["The counts include any duplicates."] * config.drop_duplicates
    stored = round(size * _gzip_share(stretches, config)) if config.is_gzip else size
    plan.forecast = Forecast(records, stored, size * config.shuffle, details=Details(notes=notes))


def review_repack(plan: Plan[RepackConfig], run: Run, books: Tally) -> None:
    config, totals, read = plan.config, Fates(run).totals, plan.context.records
    if config.drop_duplicates:
        books.records = sum(totals)
        counts: Row = {"read": read, "duplicates": read - books.records, "written": books.records}
        books.tables["records"] = [counts]
    if not (division := plan.context.division):
        return
    rows: list[Row] = [
        {"split": split, "records": count}
        for split, count in zip(config.splits, totals, strict=True)
    ]
    for row, groups in zip(rows, division.groups or (), strict=False) if config.key else ():
        row["groups"] = groups
    books.tables["splits"] = rows
    if empty := [str(row["split"]) for row in rows if not row["records"]]:
        what = f"values of {config.key}" if config.key else "records"
        books.notes.append(
            f"There are too few {what} for {' and '.join(empty)}, whose files are empty."
        )
