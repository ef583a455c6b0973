"""Running a pipeline's stages on a Dask client, one after the other.

Dask places the tasks, and repeats those of a worker that is lost.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import pickle
import queue
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import apache_beam as beam
import cloudpickle
import distributed

from recordmill.engine import progress
from recordmill.engine.progress import Event, Meter, ProgressCallback
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, some_of
from recordmill.runners.dask import tasks
from recordmill.runners.dask.checks import Terms, gates, installation_problem, unfit
from recordmill.runners.dask.clients import Cluster
from recordmill.runners.dask.elements import Packet, unpack
from recordmill.runners.dask.stages import Stage, Store, stages_of
from recordmill.runners.dask.tasks import Bundle, Outcome
from recordmill.runners.package import installed

_LOG = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_WIND_DOWN_SECONDS = 5
_FIRST_GROUPS_PER_TASK = 2
# A task is long enough that the driver and the scheduler see at most this many in a second.
_TASKS_PER_SECOND = 50
_LEAST_TASK_SECONDS = 4


class _Progress:
    """Tasks report their amounts so far, so one that is repeated does not count twice."""

    def __init__(self, callback: ProgressCallback | None) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._meter = Meter(callback or (lambda *_: None))
        self.running: dict[int, Counter[str]] = {}

    def take(self, bundle: int, news: list[Event]) -> None:
        for event in news if bundle in self.running else ():
            if "total" in event:
                self._meter.take(event)
            elif (more := event["amount"] - self.running[bundle][event["stage"]]) > 0:
                self.running[bundle][event["stage"]] += more
                self._meter.take(event | {"amount": more})

    def take_inbox(self) -> None:
        while not self.inbox.empty():
            _, message = self.inbox.get()
            self.take(*message)


class _Driver:
    def __init__(self, cluster: Cluster, terms: Terms, progress: _Progress) -> None:
        self._cluster, self._terms, self._progress = cluster, terms, progress
        self._executor = cluster.client.get_executor(pure=False)
        self._numbers = itertools.count()
        self._stores: dict[Store, dict[Any, list[Packet]]] = defaultdict(lambda: defaultdict(list))

    def _on_all_workers(self, call: Callable[[], Any], **options: Any) -> list[Any]:
        """One that does not answer has left, or will be checked by its first task."""
        arguments = gates()[1], installed(), cloudpickle.dumps(call)
        answers = self._cluster.client.run(*arguments, on_error="ignore", **options)
        return [answer for _, answer in sorted(answers.items())]

    def check_workers(self) -> None:
        answers = self._on_all_workers(functools.partial(tasks.check, self._terms))
        problems = {
            name: pickle.loads(result) if result else installation_problem(found, installed())
            for name, found, result in answers
        }
        for name in [name for name, problem in problems.items() if problem == tasks.BUSY]:
            _LOG.warning(
                "The run may have to wait for the worker %s, which %s", name, problems.pop(name)
            )
        names = [name for name, problem in problems.items() if problem]
        if names:
            others = f" Also unfit: {some_of(names[1:])}." if names[1:] else ""
            raise unfit(names[0], problems[names[0]] + others)

    def wind_down(self) -> None:
        self._executor.shutdown(wait=False)
        call = functools.partial(tasks.wind_down, self._terms.run.id, _WIND_DOWN_SECONDS)
        self._on_all_workers(call, callback_timeout=_WIND_DOWN_SECONDS + 2)

    def run_stage(self, stage: Stage) -> None:
        stored = self._stores.pop(stage.source, {})
        waiting = deque([(None, [])] if stage.is_impulse else stored.items())
        sides = {store: self._stores[store][None] for store in stage.side_stores}
        code, running = cloudpickle.dumps(stage), dict[Any, Bundle]()
        started, groups, done, worked = time.monotonic(), len(waiting), 0, 0.0
        groups_per_second, cpu_before = 0.0, time.process_time()
        while waiting or running:
            threads = max(self._cluster.threads(), 1)
            seconds = max(_LEAST_TASK_SECONDS, threads / _TASKS_PER_SECOND)
            # While much is left, a queue hides the round trips and lets an adaptive cluster grow.
            while waiting and len(running) < threads * (2 if len(waiting) > 4 * threads else 1):
                most = math.ceil(groups_per_second * seconds) or _FIRST_GROUPS_PER_TASK
                # Ever smaller towards the end, so that the workers finish together.
                count = min(most, math.ceil(len(waiting) / (2 * threads)))
                own = [waiting.popleft() for _ in range(count)]
                bundle = Bundle(next(self._numbers), self._terms, code, own, sides, seconds)
                running[self._submit(bundle)] = bundle
            for future in concurrent.futures.wait(running, _POLL_SECONDS, "FIRST_COMPLETED").done:
                if _has_killed(future):
                    raise _deaths(running, future.exception())
                bundle = running.pop(future)
                outcome = self._settle(future, bundle)
                waiting.extendleft(reversed(bundle.groups[outcome.groups :]))
                groups_per_second = outcome.groups / (outcome.seconds or 1)
                done, worked = done + 1, worked + outcome.seconds
            self._progress.take_inbox()
        _LOG.info(
            "Stage %s: %d groups in %d tasks, %.3f s of work in %.3f s, %.3f s of the driver's CPU",
            *(stage.source.name, groups, done, worked),
            *(time.monotonic() - started, time.process_time() - cpu_before),
        )

    def _submit(self, bundle: Bundle) -> Any:
        self._progress.running[bundle.number] = Counter()
        call = cloudpickle.dumps(functools.partial(tasks.run_bundle, bundle))
        return self._executor.submit(gates()[0], installed(), call)

    def _settle(self, future: Any, bundle: Bundle) -> Outcome:
        try:
            worker, found, result = future.result()
        except concurrent.futures.CancelledError as error:
            raise self._cluster.lost() from error
        if not result:
            raise unfit(worker, installation_problem(found, installed()))
        outcome: Outcome = pickle.loads(result)
        if outcome.problem:
            raise unfit(worker, outcome.problem)
        if outcome.failure:
            _LOG.info("On the worker %s: %s", worker, outcome.traceback)
            failure = progress.failure_of(outcome.failure)
            is_its_own = failure.code in ("missing_extra", "memory", "storage", "disk_full")
            message = f"On the worker {worker}: {failure}"
            raise RecordmillError(message, code=failure.code) if is_its_own else failure
        for store, key, packet in outcome.packed:
            self._stores[store][key].append(packet)
        self._progress.take(bundle.number, outcome.news)
        del self._progress.running[bundle.number]
        return outcome


def _has_killed(future: Any) -> bool:
    has_ended = future.done() and not future.cancelled()
    return has_ended and isinstance(future.exception(), distributed.KilledWorker)


def _deaths(running: dict[Any, Bundle], error: Any) -> RecordmillError:
    # Dask blames every task that was on the worker, and tells of them one by one.
    concurrent.futures.wait(running, 1)
    groups = (
        group
        for future, bundle in running.items()
        if _has_killed(future)
        for group in bundle.groups
    )
    firsts = (value for _, packets in groups for value in unpack(packets[:1]))
    paths = [
        each.path for task in firsts if isinstance(task, Task) for each in task.inputs if each.files
    ]
    return RecordmillError(
        f"{error.allowed_failures + 1} workers died on the same task, the last of them "
        f"{error.last_worker.address}. Give the workers more memory or a longer wall time, and see "
        "their logs." + (f" The inputs that were on it: {some_of(paths, 40)}." if paths else ""),
        code="worker_died",
    )


def run_on_dask(
    pipeline: beam.Pipeline, cluster: Cluster, terms: Terms, callback: ProgressCallback | None
) -> None:
    """Runs `pipeline` to its end. On any error, or an interrupt, its tasks are cancelled."""
    progress = _Progress(callback)
    driver = _Driver(cluster, terms, progress)
    cluster.client.subscribe_topic(terms.run.id, progress.inbox.put)
    try:
        driver.check_workers()
        for stage in stages_of(pipeline):
            driver.run_stage(stage)
    except Exception as error:
        if not isinstance(error, RecordmillError) and not cluster.is_connected():
            raise cluster.lost() from error
        raise
    finally:
        # The cluster may be gone, and that must not hide the run's own result.
        with contextlib.suppress(Exception):
            if cluster.is_connected():
                cluster.client.unsubscribe_topic(terms.run.id)
                driver.wind_down()
