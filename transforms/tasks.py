"""The three shapes that every step has: one worker makes tasks, all do them, one gathers."""

import errno
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from recordmill.collector import rarely_collecting
from recordmill.engine.result import Result
from recordmill.engine.run import Handoff, Run
from recordmill.engine.task import Task
from recordmill.transforms.base import Results, RunFn, Tasks, Transform, count

_MOST_ENTRIES_SENT = 1000


def _keyed_as_one(element: Any, run: Run) -> tuple[int, Any]:
    """A runner holds many copies of all that it gathers, so a long result goes through a file."""
    if isinstance(element, Result) and len(element.entries) > _MOST_ENTRIES_SENT:
        return 0, run.hand_off(element)
    return 0, element


def _gathered(elements: PCollection[Any] | Sequence[PCollection[Any]] | PBegin, run: Run) -> Any:
    """Returns one element that has them all, for `_loaded`. At a pipeline's start it has none."""
    if isinstance(elements, PCollection):
        keyed = elements | "One key" >> beam.Map(_keyed_as_one, run)
    elif isinstance(elements, Sequence):
        keyed = [
            each | f"One key {number}" >> beam.Map(_keyed_as_one, run)
            for number, each in enumerate(elements)
        ] | beam.Flatten()
    else:
        return elements | beam.Impulse() | "Start" >> beam.Map(lambda _: (0, []))
    return keyed | "Gather" >> beam.GroupByKey()


def _loaded(gathered: tuple[int, Iterable[Any]], run: Run) -> Iterator[Any]:
    for element in gathered[1]:
        yield run.load(element) if isinstance(element, Handoff) else element


class _MakeTasks(RunFn):
    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[tuple[int, Task]]:
        order = -1
        with self.working(), rarely_collecting():
            for order, task in enumerate(self.work(_loaded(group, self.run), self.run)):
                yield order, replace(task, order=order)
        # Beam does not gather nothing, so the steps that follow need an element.
        if order < 0:
            yield 0, Task()


class _Enqueue(beam.DoFn):
    """Leaves the tasks in a folder, and yields a ticket to it for each worker."""

    def __init__(self, run: Run, folder: str) -> None:
        self.run, self.folder = run, folder

    def start_bundle(self) -> None:
        self._tickets = iter(range(self.run.local_workers))

    def process(self, numbered: tuple[int, Task]) -> Iterator[tuple[int, str]]:
        order, task = numbered
        self.run.save(Handoff[Task](f"{self.folder}/{order}"), task)
        for ticket in self._tickets:
            yield ticket, self.folder


def _dequeue(group: tuple[int, Iterable[str]], run: Run) -> Iterator[Task]:
    """Of several workers, only the one that removes a task's file gets it."""
    folder = next(iter(group[1]))
    # Network disks leave files of their own, for one that is removed while it is open.
    names = filter(str.isdecimal, os.listdir(os.path.join(run.handoffs, folder)))
    for name in sorted(names, key=int):
        handoff = Handoff[Task](f"{folder}/{name}")
        try:
            task = run.load(handoff)
            os.remove(run.path_of(handoff))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                continue
            raise
        yield task


def _ungrouped(group: tuple[int, Iterable[Task]]) -> Iterable[Task]:
    return group[1]


@dataclass
class Distribute(Transform):
    """Anything small in, or nothing at a pipeline's start. One worker makes tasks for all.

    The local runner shares keys out beforehand, and a worker that finishes early would idle. So
    there each takes the next task from a queue, whenever the steps that follow have done the last.
    """

    run: Run
    make_tasks: Callable[[Iterable[Any], Run], Iterable[Task]]

    def expand(self, elements: PCollection[Any] | PBegin) -> Tasks:
        make_tasks = beam.ParDo(_MakeTasks(self.run, self.make_tasks))
        keyed = _gathered(elements, self.run) | "Make tasks" >> make_tasks
        take = beam.FlatMap(_ungrouped)
        if self.run.local_workers > 1:
            keyed = keyed | "Queue" >> beam.ParDo(_Enqueue(self.run, uuid.uuid4().hex))
            take = beam.FlatMap(_dequeue, self.run)
        tasks: Tasks = keyed | "Spread" >> beam.GroupByKey() | "Tasks" >> take
        return tasks


class _Work(RunFn):
    def __init__(self, step: "ForEachTask") -> None:
        super().__init__(step.run, step.work, step.stage)
        self.count_metrics = step.count_metrics

    def process(self, task: Task) -> Iterator[Result]:
        result = Result(task.order)
        if not task.is_empty:
            with self.working():
                self.work(task, self.run, result)
        if self.count_metrics:
            count(**self.count_metrics(result))
        self.advance(task)
        yield result


@dataclass
class ForEachTask(Transform):
    """Tasks in, and a result for each out, which `work` has filled."""

    run: Run
    work: Callable[[Task, Run, Result], None]
    stage: str = ""
    """The progress bar that each task advances by its size."""
    count_metrics: Callable[[Result], Mapping[str, int]] | None = None

    def expand(self, tasks: Tasks) -> Results:
        results: Results = tasks | "Work" >> beam.ParDo(_Work(self))
        return results


class _Finish(RunFn):
    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[str]:
        with self.working(), rarely_collecting():
            self.work(_loaded(group, self.run), self.run)
        yield self.run.id


@dataclass
class Finish(Transform):
    """The results of one step or several in. One worker gets all, and leaves the run's summary.

    Out comes one element, for any step that has to wait for that.
    """

    run: Run
    finish: Callable[[Iterable[Result], Run], None]

    def expand(self, results: Results | Sequence[Results]) -> Any:
        return _gathered(results, self.run) | "Publish" >> beam.ParDo(
            _Finish(self.run, self.finish)
        )
