"""Beam spends half of a small run on its flags, its DoFns' signatures and packing its pickles.

The tests run some thousand pipelines in their own process, so there the answers are remembered.
Tests that start a process get Beam as it is.
"""

import bz2
import functools
import sys
import types
import weakref

from apache_beam.internal import cloudpickle_pickler
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.worker import statecache
from apache_beam.transforms import core, userstate


def _by_key(function, key):
    """A call whose key is None is not remembered."""
    known = {}

    def remembered(argument):
        if (own := key(argument)) is None or own not in known:
            known[own] = function(argument)
        return known[own]

    return remembered


def remember_what_beam_asks_again():
    view_as, all_views = PipelineOptions.view_as, weakref.WeakKeyDictionary()
    arguments_of = _by_key(
        core.get_function_args_defaults,
        lambda each: each.__func__ if isinstance(each, types.MethodType) else None,
    )

    def remembered_view(options, kind):
        # All views of one object share its values.
        views = all_views.setdefault(options, {})
        if kind not in views:
            views[kind] = view_as(options, kind)
        return views[kind]

    PipelineOptions.view_as = remembered_view
    core.get_function_args_defaults = lambda function: tuple(map(list, arguments_of(function)))
    userstate.get_dofn_specs = _by_key(userstate.get_dofn_specs, type)
    cloudpickle_pickler.bz2 = types.SimpleNamespace(
        compress=functools.lru_cache(1000)(bz2.compress),
        decompress=functools.lru_cache(1000)(bz2.decompress),
    )
    # Weighing a side input for Beam's cache walks every module, and TensorFlow has thousands.
    statecache.get_deep_size = sys.getsizeof
