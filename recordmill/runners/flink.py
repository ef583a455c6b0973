"""What Flink needs beyond Beam's defaults."""

import os

import apache_beam as beam
import yaml
from apache_beam.options.pipeline_options import (
    FlinkRunnerOptions,
    JobServerOptions,
    PipelineOptions,
    PortableOptions,
)
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor

from recordmill.cores import usable_cores
from recordmill.errors import UsageError

# From Java 17 on, Flink's serialisers may not reflect on these unless they are opened.
_JAVA_PACKAGES = ("java.lang", "java.nio", "java.util")
_KEEP_WORKERS_MS = 60_000
_BUFFER_KIB = 32
_DEFAULT_NETWORK_MIB = 64


def is_embedded(options: PipelineOptions) -> bool:
    flink = options.view_as(FlinkRunnerOptions)
    return flink.flink_master in ("[local]", "[auto]")


def prepare(options: PipelineOptions, *, stages_a_wheel: bool) -> None:
    portable, flink = options.view_as(PortableOptions), options.view_as(FlinkRunnerOptions)
    server = options.view_as(JobServerOptions)
    opens = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _JAVA_PACKAGES]
    server.job_server_jvm_properties = [*(server.job_server_jvm_properties or ()), *opens]
    # Else every step starts its Python workers anew.
    portable.environment_cache_millis = int(portable.environment_cache_millis) or _KEEP_WORKERS_MS
    if is_embedded(options) and flink.parallelism < 0:
        flink.parallelism = usable_cores()
    # Else all slots of a TaskManager share one Python process. 0 leaves it to the cores there.
    if not any(flag.startswith("--sdk_worker_parallelism") for flag in options._flags or ()):
        portable.sdk_worker_parallelism = flink.parallelism if is_embedded(options) else 0
    has_a_way = is_embedded(options) or server.artifacts_dir or flink.flink_submit_uber_jar
    if stages_a_wheel and not has_a_way:
        raise UsageError(
            "recordmill's wheel would be staged on this machine, where a remote Flink cannot read "
            "it. Pass --flink_submit_uber_jar, an --artifacts_dir that the TaskManagers see, or an "
            "image that holds recordmill with --environment_config."
        )


class _Edges(PipelineVisitor):
    """Counts where elements may cross Flink's network."""

    count = 0

    def visit_transform(self, node: AppliedPTransform) -> None:
        is_exchange = isinstance(node.transform, beam.GroupByKey | beam.Flatten)
        self.count += len(node.side_inputs) + len(node.inputs) * is_exchange


def job_server_variables(pipeline: beam.Pipeline, temp_folder: str) -> dict[str, str]:
    """Gives embedded Flink network buffers for this graph, unless the user configures it.

    The job server takes its folder from its environment; --flink_conf_dir may not reach it.
    """
    options = pipeline.options
    given = options.get_all_options(retain_unknown_options=True).get("flink_conf_dir")
    if given or "FLINK_CONF_DIR" in os.environ or not is_embedded(options):
        return {"FLINK_CONF_DIR": given} if given else {}
    edges = _Edges()
    pipeline.visit(edges)
    slots = options.view_as(FlinkRunnerOptions).parallelism
    # Twice the estimate, since Flink's own graph has some edges that Beam's does not show.
    needed_mib = 2 * edges.count * slots * (slots + 2) * _BUFFER_KIB // 1024
    size = f"{max(needed_mib, _DEFAULT_NETWORK_MIB)}m"
    folder = os.path.join(temp_folder, "flink")
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "config.yaml"), "w") as file:
        yaml.safe_dump({f"taskmanager.memory.network.{end}": size for end in ("min", "max")}, file)
    return {"FLINK_CONF_DIR": folder}
