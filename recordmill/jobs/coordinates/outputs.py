"""The files of one dataset: training's, and after them validation's."""

import glob
from collections.abc import Iterator
from dataclasses import replace

from recordmill.dataset.layout import Destination, Series, named_destination
from recordmill.dataset.outputs import read_output
from recordmill.dataset.upgrade import join_datasets, separate_validation_set
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.errors import UsageError
from recordmill.schemas.coordinates import CoordinatesConfig, name_beside

TRAINING, VALIDATION = 0, 1


def configs_by_series(config: CoordinatesConfig) -> list[CoordinatesConfig]:
    """Validation's coordinates are drawn as if the held-out boxes were all that there is."""
    if not config.validation_output:
        return [config]
    changes = {
        "coordinate_output": config.validation_output,
        "bounding_boxes": config.holdout_boxes,
        "holdout_boxes": (),
        "validation_output": None,
        "shards": None,
        "shard_size": None,
    }
    return [config, config.model_copy(update=changes)]


def destination_of(config: CoordinatesConfig) -> Destination:
    """Its pattern names the training files alone, since it is the trainer's --train_coords."""
    training = named_destination(config, gzip=True).sized(config.shard_size)
    if not config.validation_output:
        return training
    validation = named_destination(configs_by_series(config)[VALIDATION], gzip=True)
    subfolder = validation.path("").removeprefix(training.path(""))
    series = replace(validation.series[0], stem=subfolder + validation.series[0].stem)
    name = series.file_name(0, series.file_count or 1)
    if training.claims(name):
        raise UsageError(
            f"--validation_output: a trainer would take {name} for a shard of "
            "--coordinate_output. Choose another name."
        )
    count = training.series[0].file_count
    return replace(
        training,
        series=(*training.series, series),
        globs=(*training.globs, *(glob.escape(subfolder) + each for each in validation.globs)),
        pattern=training.pattern.replace("{count}", str(count)) if count else training.pattern,
    )


def series_of(config: CoordinatesConfig) -> tuple[Series, ...]:
    return destination_of(config).series


def destination_to_check(config: CoordinatesConfig) -> Destination:
    """Leaves out the names of a validation set that is another dataset's until the commit."""
    destination = destination_of(config)
    if config.validation_output and separate_validation_set(config.validation_output):
        return replace(destination, globs=named_destination(config, gzip=True).globs)
    return destination


def _last_validation(config: CoordinatesConfig) -> tuple[str | None, bool]:
    """Returns the last run's --validation_output, and whether this dataset can hold that file."""
    place = named_destination(config, gzip=True)
    last = read_output(place.folder, place.name).manifest
    path = last.config.get("validation_output") if last else None
    if not (last and path):
        return None, False
    # The folder may have been moved since.
    name = name_beside(path, last.config["coordinate_output"])
    return (place.path(name), True) if name else (path, False)


def has_moved_validation(config: CoordinatesConfig) -> bool:
    """The engine compares only the last parts of output paths, which misses another subfolder."""
    return _last_validation(config)[0] != config.validation_output


def stray_validation_notes(config: CoordinatesConfig) -> Iterator[str]:
    path, is_within_reach = _last_validation(config)
    if path and not is_within_reach and separate_validation_set(path):
        yield f"{path} is from an earlier run, and its regions may be training data now. Delete it."


def _separate_sets(config: CoordinatesConfig) -> Iterator[Destination]:
    last, is_within_reach = _last_validation(config)
    for path in (last if is_within_reach else None, config.validation_output):
        separate = separate_validation_set(path) if path else None
        if separate:
            yield separate


def prepare_commit(plan: Plan[CoordinatesConfig], run: Run, total: Result) -> None:
    """Makes both sets of files, and any that they replace, those of one dataset."""
    destination = destination_of(plan.config)
    # A manifest lists only those block tables that lie beside it.
    total.files = [
        replace(staged, block_table=None) if "/" in staged.file.name else staged
        for staged in total.files
    ]
    is_training = destination.series[TRAINING].could_name
    count = sum(is_training(staged.file.name) for staged in total.files)
    pattern = destination.pattern.replace("{count}", str(count))
    plan.destination = replace(destination, pattern=pattern)
    for separate in _separate_sets(plan.config):
        join_datasets(destination, separate)
