"""Finding the containers. Their rows are listed later, by the workers."""

import os
import sys
from collections.abc import Sequence

from recordmill import storage
from recordmill.dataset.parent import Parent
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import split_destination
from recordmill.errors import InputError, RecordmillError, UsageError, some_of
from recordmill.formats.arrays import HDF5_SUFFIXES
from recordmill.formats.containers import READABLE, kind_of
from recordmill.formats.files import stat_input
from recordmill.formats.tables import refuse_workbook
from recordmill.inputs.input import Input
from recordmill.inputs.listing import quick_reject
from recordmill.inputs.rows.reading import opened, reading_of
from recordmill.inputs.samples import table_files
from recordmill.jobs.build.plan import REVISION, code_of, use_converter
from recordmill.jobs.build.samples import find_samples
from recordmill.schemas.build import BuildConfig
from recordmill.schemas.splits import SPLIT_FILES

_BYTES_PER_WORKER = 1 << 20


def _path_and_part(pattern: str) -> tuple[str, str]:
    path, colon, part = pattern.rpartition(":")
    if colon and kind_of(path) and not os.path.exists(pattern):
        return path, part.strip("/")
    return pattern, ""


def _with_parts(config: BuildConfig, log: Result) -> tuple[str, list[Input]]:
    """Returns the folder that names start from, and a container for each part of each file."""
    patterns = list(map(_path_and_part, config.inputs))

    def matching(paths: Sequence[str], log: Result) -> tuple[str, list[Input]]:
        return find_samples(config.model_copy(update={"inputs": tuple(paths)}), log)

    folder, files = matching([path for path, _ in patterns], log)
    parts = dict.fromkeys(part for _, part in patterns)
    if list(parts) == [""]:
        return folder, files
    containers = []
    for part in parts:
        _, own = matching([path for path, each in patterns if each == part], Result())
        for each in own:
            name = each.path.removeprefix(folder) + (f":{part}" if part else "")
            containers.append(each._replace(name=name, part=part))
    return folder, sorted(containers)


def _containers_among(found: Sequence[Input], config: BuildConfig, log: Result) -> list[Input]:
    """A folder of tables often has a README, or a file such as Spark's _SUCCESS."""
    containers = [each for each in found if kind_of(each.path)]
    # Beside other containers, such a file describes them.
    containers = [each for each in containers if not each.path.endswith(".json")] or containers
    others = sorted({each.path for each in found} - {each.path for each in containers})
    for path in others:
        if not containers or path in config.inputs:
            refuse_workbook(path)
            reason = f"its suffix is none of a file of rows. Readable are {READABLE}."
            raise InputError(path, reason, "Rename it, or leave out --rows.")
    if others:
        log.notes.append(f"Left out, since they are no files of rows: {some_of(others)}.")
    return containers


def _checked(each: Input, config: BuildConfig) -> Input:
    """Returns it with all the files that hold its values."""
    if each.files[:1] == () or each.files[0].path != each.path:
        each = each._replace(files=(stat_input(each.path, or_folder=True),))
    reject = quick_reject(each.files[0])
    if reject:
        raise InputError.of(reject)
    may_link = each.path.lower().endswith(HDF5_SUFFIXES) and not storage.is_url(each.path)
    if not each.part and not may_link:
        return each
    with opened(each, reading_of(config)) as container:
        if not container.has_parts:
            raise UsageError(f"{each.path} has no groups or arrays. Leave out ':{each.part}'.")
        return each._replace(files=(*each.files, *dict.fromkeys(container.linked_files())))


def plan_of(
    containers: Sequence[Input], folder: str, config: BuildConfig, log: Result
) -> Plan[BuildConfig]:
    destination = split_destination(config.output_dir, config, ())
    parent = Parent(destination)
    was_by_layout = parent.manifest and parent.manifest.config.get("split_by") == SPLIT_FILES
    if was_by_layout and config.may_split_by_layout:
        config = config.model_copy(update={"split_by": SPLIT_FILES})
    files = [*(file for each in containers for file in each.files), *table_files(config)]
    plan = Plan(config, destination, files, containers, result=log, code=f"rows {REVISION}")
    plan.workers = sum(file.size for file in files) // _BYTES_PER_WORKER
    if config.convert:
        code, plan.config = code_of(config)
        use_converter(plan, code, folder, parent)
        plan.code, plan.workers = code.digest, sys.maxsize
    return plan


def find_containers(config: BuildConfig) -> Plan[BuildConfig]:
    log = Result()
    folder, found = _with_parts(config, log)
    if log.rejects:
        raise RecordmillError("Not all inputs are there. Nothing was written.", log.rejects)
    containers = [_checked(each, config) for each in _containers_among(found, config, log)]
    return plan_of(containers, folder, config, log)
