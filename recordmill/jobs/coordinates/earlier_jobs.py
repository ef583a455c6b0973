"""The runs that one command makes first: the partitions of its segmentations."""

import urllib.parse
from collections.abc import Iterator

from recordmill import storage
from recordmill.formats.volumes import inspect_volume
from recordmill.jobs.coordinates.counting import sources_by_series
from recordmill.schemas.config import JobConfig
from recordmill.schemas.coordinates import SEGMENTATION_FIELDS, CoordinatesConfig
from recordmill.schemas.partitions import PartitionsConfig
from recordmill.schemas.volumes import NamedVolume, Volume, VolumeJobConfig

FFN_THRESHOLDS = (0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def _partitions_of(segmentation: NamedVolume, config: CoordinatesConfig) -> NamedVolume:
    name = urllib.parse.quote(segmentation.name, safe=" ")
    path = storage.join(storage.split(config.coordinate_output)[0], f"{name}.partitions.h5")
    return NamedVolume(name=segmentation.name, path=path, dataset="af")


def partition_volumes(config: CoordinatesConfig) -> tuple[NamedVolume, ...]:
    made = (_partitions_of(each, config) for each in config.segmentations)
    return config.partition_volumes or tuple(made)


def earlier_configs(config: CoordinatesConfig) -> Iterator[JobConfig]:
    shared = {name: getattr(config, name) for name in VolumeJobConfig.model_fields}
    given = {name: getattr(config, name) for name in SEGMENTATION_FIELDS}
    settings = {"thresholds": FFN_THRESHOLDS} | shared
    settings |= {name: value for name, value in given.items() if value is not None}
    # So that a wrong box does not show only after all partitions are made.
    if config.bounding_boxes or config.holdout_boxes:
        for each in config.segmentations:
            info = inspect_volume(each, config, config.axes)
            sources_by_series(each.name, info, config)
    for each in config.segmentations:
        source, made = (
            Volume(path=volume.path, dataset=volume.dataset)
            for volume in (each, _partitions_of(each, config))
        )
        yield PartitionsConfig.model_validate(
            settings | {"input_volume": source, "output_volume": made}
        )
