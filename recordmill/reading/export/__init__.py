"""Making a dataset open in other libraries. None of them is imported."""

from recordmill.reading.export.croissant import export_croissant
from recordmill.reading.export.source import Exported, Source
from recordmill.reading.export.tfds import export_tfds
from recordmill.schemas.reading import ExportConfig


def export(config: ExportConfig) -> Exported:
    return (export_tfds if config.to == "tfds" else export_croissant)(Source.of(config), config)
