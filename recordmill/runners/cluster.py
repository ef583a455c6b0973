"""Running on Flink, Dataflow or any other runner that Beam submits to."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

from recordmill import storage
from recordmill.errors import UsageError
from recordmill.runners import flink
from recordmill.runners.options import runner_name
from recordmill.runners.package import build_wheel

_LOG = logging.getLogger(__name__)


def is_dry_run(options: PipelineOptions) -> bool:
    return runner_name(options) == "dataflow" and bool(options.view_as(TestOptions).dry_run)


def _environment(options: PipelineOptions) -> str:
    """Returns where the Python workers run: LOOPBACK means on this machine."""
    runner = runner_name(options)
    is_embedded = runner == "prism" or (runner == "flink" and flink.is_embedded(options))
    chosen = options.view_as(PortableOptions).environment_type
    return str(chosen or ("LOOPBACK" if is_embedded else "DOCKER")).upper()


def _check_dataflow_locations(options: PipelineOptions) -> None:
    """Of a wrong one Beam only warns. It may then create a bucket, and put the job there."""
    cloud = options.view_as(GoogleCloudOptions)
    validator = PipelineOptionsValidator(options, None)
    for name in ("temp_location", "staging_location"):
        location = getattr(cloud, name)
        if location and validator.validate_gcs_path(cloud, name):
            raise UsageError(
                f"--{name}: {location} is no folder on Cloud Storage. Give gs://BUCKET/FOLDER, "
                "with a valid name for the bucket."
            )


def _check_stock_dataflow(options: PipelineOptions, paths: Sequence[str]) -> None:
    """Refuses what Dataflow's workers cannot reach, unless they have an image of the user's."""
    for path in paths:
        if path.startswith("s3://"):
            raise UsageError(
                f"{path} is on S3, but Dataflow's workers get no AWS credentials from this "
                "machine. Use gs://, or an image that provides them, with --sdk_container_image."
            )
        if not storage.is_url(path) and not is_dry_run(options):
            raise UsageError(
                f"{path} is a local path, which Dataflow's workers cannot see. Use gs://, or an "
                "image that has this path, with --sdk_container_image."
            )


def prepare(options: PipelineOptions, paths: Sequence[str], temp_folder: str) -> None:
    """Fills in what the workers need and the user has not set. They must reach `paths`."""
    portable, setup = options.view_as(PortableOptions), options.view_as(SetupOptions)
    environment = _environment(options)
    image = options.view_as(WorkerOptions).sdk_container_image or portable.environment_config
    if runner_name(options) == "dataflow":
        _check_dataflow_locations(options)
        if not image:
            _check_stock_dataflow(options, paths)
    if environment == "LOOPBACK":
        # Else the workers are threads of this process, and share one core.
        options.view_as(DebugOptions).add_experiment("use_loopback_process_worker")
    elif local := next((path for path in paths if not storage.is_url(path)), None):
        _LOG.warning(
            "Warning: %s is a local path, but the workers run elsewhere. Unless every worker "
            "mounts it under that name, the job will fail. Use gs:// or s3:// paths.",
            local,
        )
    packages = setup.extra_packages or []
    has_code = image or setup.setup_file or any("recordmill" in each for each in packages)
    needs_a_wheel = environment == "DOCKER" and not has_code and not portable.environment_options
    if needs_a_wheel:
        setup.extra_packages = [*packages, build_wheel(temp_folder)]
    if runner_name(options) == "flink":
        flink.prepare(options, stages_a_wheel=needs_a_wheel)


@contextlib.contextmanager
def _with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def run_on_cluster(pipeline: beam.Pipeline) -> None:
    """Submits `pipeline` and waits for it. An interrupt cancels the job, if Beam can."""
    # Now, because submitting a pipeline resets its runner.
    is_flink = runner_name(pipeline.options) == "flink"
    is_remote = not flink.is_embedded(pipeline.options)
    # Beam starts workers on this machine as plain `python`, which may be another one.
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", os.defpath)
    with tempfile.TemporaryDirectory() as folder:
        own = flink.job_server_variables(pipeline, folder) if is_flink else {}
        with _with_variables(own | {"PATH": path}):
            result = None
            try:
                result = pipeline.run()
                result.wait_until_finish()
            except KeyboardInterrupt:
                if result:
                    with contextlib.suppress(Exception):
                        result.cancel()
                if is_flink and is_remote:
                    _LOG.warning(
                        "Beam cannot cancel a job on a Flink cluster. Cancel it in Flink's web "
                        "interface, or with 'flink cancel'."
                    )
                raise
