"""Running on Flink, Dataflow or any other runner that Beam submits to."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    FlinkRunnerOptions,
    JobServerOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)

from recordmill.cores import usable_cores
from recordmill.engine.runners.options import runner_name
from recordmill.engine.runners.package import build_wheel
from recordmill.formats import storage

_LOG = logging.getLogger(__name__)
_EMBEDDED_FLINK = ("[local]", "[auto]")
# From Java 17 on, Flink's serialisers may not reflect on these unless they are opened.
_JAVA_PACKAGES = ("java.lang", "java.nio", "java.util")
_KEEP_WORKERS_MS = 60_000


def is_dry_run(options: PipelineOptions) -> bool:
    return runner_name(options) == "dataflow" and bool(options.view_as(TestOptions).dry_run)


def _environment(options: PipelineOptions) -> str:
    """Returns where the Python workers run: LOOPBACK means on this machine."""
    runner = runner_name(options)
    master = options.view_as(FlinkRunnerOptions).flink_master
    is_embedded = runner == "prism" or (runner == "flink" and master in _EMBEDDED_FLINK)
    chosen = options.view_as(PortableOptions).environment_type
    return str(chosen or ("LOOPBACK" if is_embedded else "DOCKER")).upper()


def prepare(options: PipelineOptions, paths: Iterable[str], temp_folder: str) -> None:
    """Fills in what the workers need and the user has not set. `paths` are the job's."""
    portable, setup = options.view_as(PortableOptions), options.view_as(SetupOptions)
    environment = _environment(options)
    if environment == "LOOPBACK":
        # Else the workers are threads of this process, and share one core.
        options.view_as(DebugOptions).add_experiment("use_loopback_process_worker")
    elif local := next((path for path in paths if not storage.is_url(path)), None):
        _LOG.warning(
            "Warning: %s is a local path, but the workers run elsewhere. Unless every worker "
            "mounts it under that name, the job will fail. Use gs:// or s3:// paths.",
            local,
        )
    image = options.view_as(WorkerOptions).sdk_container_image or portable.environment_config
    packages = setup.extra_packages or []
    has_code = image or setup.setup_file or any("recordmill" in each for each in packages)
    if environment == "DOCKER" and not has_code and not portable.environment_options:
        setup.extra_packages = [*packages, build_wheel(temp_folder)]
    if runner_name(options) == "flink":
        _prepare_flink(options)


def _prepare_flink(options: PipelineOptions) -> None:
    portable, flink = options.view_as(PortableOptions), options.view_as(FlinkRunnerOptions)
    server = options.view_as(JobServerOptions)
    opens = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _JAVA_PACKAGES]
    server.job_server_jvm_properties = [*(server.job_server_jvm_properties or ()), *opens]
    # Else every step starts its Python workers anew.
    portable.environment_cache_millis = int(portable.environment_cache_millis) or _KEEP_WORKERS_MS
    if flink.flink_master in _EMBEDDED_FLINK and flink.parallelism < 0:
        flink.parallelism = portable.sdk_worker_parallelism = usable_cores()


@contextlib.contextmanager
def _our_python_first() -> Iterator[None]:
    """Beam starts workers on this machine as plain `python`, which may be another one."""
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + path
    try:
        yield
    finally:
        os.environ["PATH"] = path


def run_on_cluster(pipeline: beam.Pipeline) -> None:
    """Submits `pipeline` and waits for it. An interrupt cancels the job, if Beam can."""
    with _our_python_first():
        result = pipeline.run()
        try:
            result.wait_until_finish()
        except KeyboardInterrupt:
            with contextlib.suppress(Exception):
                result.cancel()
            if runner_name(pipeline.options) == "flink":
                _LOG.warning(
                    "Beam cannot cancel a job on a Flink cluster. Cancel it in Flink's web "
                    "interface, or with 'flink cancel'."
                )
            raise
