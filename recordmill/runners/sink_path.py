"""The path that Beam's own sink is given."""

from typing import Any

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider, StaticValueProvider

from recordmill import storage


class SinkPath(StaticValueProvider):
    """A path that makes Beam's file systems usable in whichever process the sink asks for it.

    Workers that Beam starts on the submitting machine get no options, and its S3 client insists
    on having some.
    """

    def __init__(self, path: str) -> None:
        self.value_type, self.value = str, path

    def get(self) -> Any:
        if FileSystems._pipeline_options is None and not RuntimeValueProvider.runtime_options:
            FileSystems.set_options(PipelineOptions([]))
        storage.connect(self.value)
        return self.value
