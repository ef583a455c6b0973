"""Makes Beam start in half its time, in a process that runs nothing but one of our own jobs.

Beam imports every library for which it has a connector. It then spends half of a small run on
parsing its flags and on its DoFns' signatures, hundreds of times over. A program that calls
recordmill may want those connectors, so there Beam is left as it is.
"""

import functools
import importlib
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from recordmill.registry import job_entry_points

# Beam does without each of these if it is not installed.
_UNUSED = ("apache_beam.io.gcp.bigquery", "bson", "dill", "pandas", "pyarrow")
_is_allowed = False


def allow_for(job: str) -> None:
    """For the command and its workers. Another package's job may use any part of Beam."""
    global _is_allowed
    entry = job_entry_points().get(job)
    _is_allowed = entry is not None and entry.module.startswith("recordmill.")


def import_beam() -> None:
    """For a local run."""
    if not _is_allowed or "apache_beam" in sys.modules:
        return
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("apache_beam")
    finally:
        for name in hidden:
            del sys.modules[name]
    remember_answers()


def _remembering(function: Callable[[Any], Any], key_of: Callable[[Any], Hashable]) -> Any:
    """A call whose key is None is not remembered."""
    known: dict[Hashable, Any] = {}

    def remembered(argument: Any) -> Any:
        key = key_of(argument)
        if key is None:
            return function(argument)
        if key not in known:
            known[key] = function(argument)
        return known[key]

    return remembered


def _function_of(method: Any) -> Hashable:
    return method.__func__ if isinstance(method, types.MethodType) else None


@functools.cache
def remember_answers() -> None:
    """Changes no result of Beam's."""
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.transforms import core, userstate

    view_as, all_views = PipelineOptions.view_as, weakref.WeakKeyDictionary[Any, Any]()
    arguments_of = _remembering(core.get_function_args_defaults, _function_of)

    def remembered_view(options: Any, kind: Any) -> Any:
        # All views of one object share its values.
        views = all_views.setdefault(options, {})
        if kind not in views:
            views[kind] = view_as(options, kind)
        return views[kind]

    def copied_arguments(function: Any) -> tuple[list[Any], ...]:
        return tuple(map(list, arguments_of(function)))

    setattr(PipelineOptions, "view_as", remembered_view)  # noqa: B010
    vars(core)["get_function_args_defaults"] = copied_arguments
    vars(userstate)["get_dofn_specs"] = _remembering(userstate.get_dofn_specs, type)
