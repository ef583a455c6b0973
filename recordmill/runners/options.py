"""Beam's flags: checking them, and reading from them where the pipeline will run."""

import argparse
import difflib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NoReturn

from apache_beam.options.pipeline_options import (
    DirectOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    _BeamArgumentParser,
)
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner, create_runner

from recordmill.errors import UsageError, did_you_mean, import_extra
from recordmill.runners.dask import settings as dask_flags

_LOCAL_RUNNERS = ("direct", "fnapi")
# Python learns of these from Flink's job server, and so only when it submits the job.
_FLINK_SERVER_FLAGS = (
    "disable_metrics",
    "execution_mode_for_batch",
    "execution_retry_delay",
    "faster_copy",
    "flink_conf_dir",
    "max_bundle_size",
    "max_bundle_time_mills",
    "number_of_execution_retries",
    "object_reuse",
    "operator_chaining",
    "state_backend",
    "state_backend_storage_path",
)
# Beam's sink writes a file per bundle, and Flink would end a bundle after a few thousand records.
_FLINK_DEFAULTS = ("--max_bundle_size=10000000", "--max_bundle_time_mills=600000")
_OTHER_WORDS = {"dask_partition": "dask_queue", "dask_time": "dask_walltime"}


class _Parser(_BeamArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message[0].upper() + message[1:] + ".")


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    for name in _FLINK_SERVER_FLAGS:
        parser.add_argument(f"--{name}")
    dask_flags.add_flags(parser)
    return parser


def beam_flags() -> dict[str, argparse.Action]:
    """Returns each of Beam's flags by its name, without the dashes."""
    return {flag.lstrip("-"): action for flag, action in _parser()._option_string_actions.items()}


def nearest_flag(name: str, job_flags: Iterable[str], prefix: str = "") -> str:
    """Beam has hundreds of flags, so one of them is offered only if it is very near."""
    name = _OTHER_WORDS.get(name, name)
    very_near = difflib.get_close_matches(name, beam_flags(), cutoff=0.8)
    return did_you_mean(name, [*job_flags, *very_near], prefix)


def _spell_as_beam_does(word: str) -> str:
    flag, equals, value = word.partition("=")
    underscored = flag[2:].replace("-", "_")
    if flag.startswith("--") and underscored in beam_flags():
        return f"--{underscored}{equals}{value}"
    return word


def check_beam_args(words: Sequence[str], job_flags: Iterable[str]) -> list[str]:
    """Returns `words` as Beam spells them. Beam only warns of a flag it does not know."""
    words = [_spell_as_beam_does(word) for word in words]
    _, unknown = _parser().parse_known_args(words)
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        name = flag.lstrip("-").replace("-", "_")
        raise UsageError(f"Unknown flag {flag}." + nearest_flag(name, job_flags, "--"))
    if unknown:
        raise UsageError(
            f"Unexpected argument '{unknown[0]}'. Write a list with commas and no spaces, and put "
            "a path that has spaces in quotes."
        )
    return words


def refuse_repeats(words: Sequence[str]) -> None:
    """Of a flag that takes one value, Beam keeps the last."""
    starts = [at for at, word in enumerate(words) if word.startswith("--")]
    given: dict[str, object] = {}
    for start, stop in itertools.pairwise([*starts, len(words)]):
        action = beam_flags().get(words[start].lstrip("-").partition("=")[0])
        if isinstance(action, argparse._StoreAction):
            value = getattr(_parser().parse_known_args(words[start:stop])[0], action.dest)
            if given.setdefault(action.dest, value) != value:
                raise UsageError(
                    f"--{action.dest} is given twice, with different values. Give one."
                )


def pipeline_options(beam_args: Sequence[str]) -> PipelineOptions:
    options = PipelineOptions(list(beam_args))
    if runner_name(options) == "flink":
        given = {word.partition("=")[0] for word in beam_args}
        defaults = [flag for flag in _FLINK_DEFAULTS if flag.partition("=")[0] not in given]
        options = PipelineOptions([*defaults, *beam_args])
    # Dataflow's default is to pickle __main__, which holds nothing that a worker needs.
    options.view_as(SetupOptions).save_main_session = False
    if options.view_as(StandardOptions).streaming:
        raise UsageError("recordmill's jobs are batch jobs. Leave out --streaming.")
    if options.view_as(GoogleCloudOptions).template_location:
        raise UsageError(
            "A template would repeat one run's plan for ever. Leave out --template_location, and "
            "schedule 'recordmill run' instead."
        )
    if any(word.startswith("--s3_") for word in beam_args):
        raise UsageError(
            "Beam's --s3_ flags would reach only its own sink. Set AWS_ENDPOINT_URL, "
            "AWS_ACCESS_KEY_ID and the other standard variables instead, on the workers too."
        )
    if options.view_as(DirectOptions).direct_num_workers < 0:
        raise UsageError("--direct_num_workers must be 1 or more, or 0 for all cores.")
    if options.view_as(DirectOptions).direct_runner_bundle_repeat:
        raise UsageError(
            "A local run frees its temporary files as it goes, so it cannot repeat bundles."
        )
    return options


def runner_name(options: PipelineOptions) -> str:
    """Returns the short name, such as flink for FlinkRunner or for its full import path."""
    runner: str = options.view_as(StandardOptions).runner or "direct"
    return runner.rpartition(".")[2].lower().removesuffix("runner")


def is_local(options: PipelineOptions) -> bool:
    return runner_name(options) in _LOCAL_RUNNERS


def dask_settings(
    beam_args: Sequence[str], *, has_client: bool = False
) -> dask_flags.DaskSettings | None:
    """Returns None for any other runner."""
    parsed = _parser().parse_known_args(beam_args)[0]
    if runner_name(PipelineOptions([], runner=parsed.runner)) == "dask":
        return dask_flags.settings_of(parsed, has_client=has_client)
    given = dask_flags.given_in(parsed)
    if given:
        raise UsageError(f"--dask_{min(given)} needs --runner DaskRunner.")
    if has_client:
        raise UsageError(f"A Dask client cannot run a job for {parsed.runner}. Give only one.")
    return None


def runner(options: PipelineOptions) -> PipelineRunner:
    """For Dask, it only builds the graph."""
    if is_local(options) or runner_name(options) == "dask":
        return FnApiRunner()
    if runner_name(options) == "dataflow":
        import_extra("google.cloud.storage", "gcp", "Dataflow")
    name = options.view_as(StandardOptions).runner
    try:
        found: PipelineRunner = create_runner(name)
    except ValueError:
        known = [
            "DirectRunner",
            "DaskRunner",
            "FlinkRunner",
            "DataflowRunner",
            "PrismRunner",
            "PortableRunner",
        ]
        hint = did_you_mean(name, known)
        if "slurm" in name.lower():
            hint = " For SLURM, give --runner DaskRunner --dask_cluster slurm."
        raise UsageError(f"Unknown runner '{name}'.{hint}") from None
    return found
