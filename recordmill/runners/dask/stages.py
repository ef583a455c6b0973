"""A Beam pipeline as stages: the ParDos that a task runs in a row, from one shuffle to the next.

Beam's own DaskRunner has no Impulse and no output tags. It also keeps each ParDo's whole output
in a bag, where ours stream records into the sink, and it computes a lost bag again, where Beam's
sink and our steps count on a GroupByKey's output to stay as it was.
"""

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor
from apache_beam.pvalue import PCollection


class Store(NamedTuple):
    """Elements that wait for a later stage."""

    name: str
    is_keyed: bool = False


class View(NamedTuple):
    """A side input."""

    store: Store
    kind: Any
    options: dict[str, Any]


class Step(NamedTuple):
    fn: beam.DoFn
    args: Sequence[Any]
    kwargs: dict[str, Any]
    views: list[View]
    readers: dict[str | None, list[Any]]
    """By output tag, the steps and stores that get its elements."""


class Stage(NamedTuple):
    source: Store
    is_impulse: bool
    readers: list[Step | Store]

    def parts(self) -> Iterator[Step | Store]:
        waiting = list(self.readers)
        while waiting:
            each = waiting.pop()
            yield each
            if isinstance(each, Step):
                waiting += [reader for own in each.readers.values() for reader in own]

    @property
    def side_stores(self) -> set[Store]:
        steps = (each for each in self.parts() if isinstance(each, Step))
        return {view.store for step in steps for view in step.views}


class _Graph(PipelineVisitor):
    def __init__(self) -> None:
        self.starts: list[AppliedPTransform] = []
        self._readers: dict[Any, list[AppliedPTransform]] = defaultdict(list)
        self._side_stores: dict[Any, Store] = {}
        # For each PCollection, the starts of the stages that make it, and of all that it needs.
        self._made_by: dict[Any, set[AppliedPTransform]] = {}
        self._needs: dict[Any, set[AppliedPTransform]] = {}

    def visit_transform(self, node: AppliedPTransform) -> None:
        is_start = isinstance(node.transform, beam.Impulse | beam.GroupByKey)
        is_known = is_start or isinstance(node.transform, beam.ParDo | beam.Flatten)
        inputs = [each for each in node.inputs if isinstance(each, PCollection)]
        if not is_known or not all(each.windowing.is_default() for each in inputs):
            raise NotImplementedError(f"{node.full_label} has no translation to Dask")
        sides = [view.pvalue for view in node.side_inputs]
        for each in inputs:
            self._readers[each].append(node)
        for each in sides:
            self._side_stores.setdefault(each, Store(f"{node.full_label}/{len(self._side_stores)}"))
        made_by = {start for each in inputs for start in self._made_by[each]}
        # A step cannot be in a stage that its side input must wait for.
        if is_start or any(made_by & self._needs[each] for each in sides):
            self.starts.append(node)
            made_by = {node}
        for output in node.outputs.values():
            self._made_by[output] = made_by
            self._needs[output] = made_by.union(*(self._needs[each] for each in inputs + sides))

    def stage(self, start: AppliedPTransform) -> Stage:
        return Stage(_input_of(start), isinstance(start.transform, beam.Impulse), self._run(start))

    def _run(self, node: Any) -> list[Step | Store]:
        readers = {tag: self._readers_of(output) for tag, output in node.outputs.items()}
        transform = node.transform
        if not isinstance(transform, beam.ParDo):
            return readers[None]
        views = [
            View(self._side_stores[view.pvalue], type(view), view._view_options())
            for view in node.side_inputs
        ]
        return [Step(transform.fn, transform.args, transform.kwargs, views, readers)]

    def _readers_of(self, elements: Any) -> list[Step | Store]:
        readers: list[Step | Store] = []
        for node in self._readers[elements]:
            readers += [_input_of(node)] if node in self.starts else self._run(node)
        return [*readers, self._side_stores[elements]] if elements in self._side_stores else readers


def _input_of(start: AppliedPTransform) -> Store:
    return Store(start.full_label, isinstance(start.transform, beam.GroupByKey))


def stages_of(pipeline: beam.Pipeline) -> list[Stage]:
    """Each comes after all that write what it reads."""
    graph = _Graph()
    pipeline.visit(graph)
    stages = list(map(graph.stage, graph.starts))
    writes = [{each for each in stage.parts() if isinstance(each, Store)} for stage in stages]
    earlier = {
        at: [other for other, own in enumerate(writes) if own & {stage.source, *stage.side_stores}]
        for at, stage in enumerate(stages)
    }
    return [stages[at] for at in graphlib.TopologicalSorter(earlier).static_order()]
