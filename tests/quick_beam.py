"""Beam spends half of a small run on parsing its flags and its DoFns' signatures, again and again.

The tests run some thousand pipelines in their own process, so there the answers are remembered.
Tests that start a process get Beam as it is.
"""

import types
import weakref

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms import core


def remember_what_beam_asks_again():
    view_as, arguments_of, known = PipelineOptions.view_as, core.get_function_args_defaults, {}
    all_views = weakref.WeakKeyDictionary()

    def remembered_view(options, kind):
        # All views of one object share its values.
        views = all_views.setdefault(options, {})
        if kind not in views:
            views[kind] = view_as(options, kind)
        return views[kind]

    def remembered_arguments(function):
        if not isinstance(function, types.MethodType):
            return arguments_of(function)
        if function.__func__ not in known:
            known[function.__func__] = arguments_of(function)
        return tuple(map(list, known[function.__func__]))

    PipelineOptions.view_as, core.get_function_args_defaults = remembered_view, remembered_arguments
