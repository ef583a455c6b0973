"""The converter's own process: it loads the user's code, and runs it on the inputs that it is sent.

It answers `Load` with a `Done`, and each input of a `Request` with lists of payloads and a `Done`.
"""

import contextlib
import hashlib
import inspect
import pickle
import random
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.random

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.engine.result import USES_NAME, Entry
from recordmill.errors import InputError, RecordmillError, explain
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.inputs.input import Input
from recordmill.inputs.listing import TRIED_AGAIN
from recordmill.jobs.build.dependencies import Dependency, encode
from recordmill.jobs.build.encoding import Encoder
from recordmill.jobs.build.images import ImageStore
from recordmill.jobs.build.samples import Row, Sample, sample_of
from recordmill.jobs.build.tracebacks import told
from recordmill.jobs.build.trials import trial_of
from recordmill.jobs.build.watching import Opened, Watcher, is_at_import
from recordmill.runners.isolation import Channel
from recordmill.schemas.build import BuildConfig, DatasetConfig
from recordmill.schemas.description import Features

RESTART_THE_CLOCK = "restart the clock"
_MESSAGE_BYTES = 1 << 20
_NO_RECORDS = "The converter gave no record for some inputs."
_PASSING = (ImportError, FileNotFoundError, PermissionError, ConnectionError, TimeoutError)


class Load(NamedTuple):
    pickled: bytes
    """The code and the config. Loading them imports another package's job, which is watched."""
    inputs_folder: str


class Request(NamedTuple):
    inputs: Sequence[Input]
    features: Features | None
    """None for a trial."""
    temp_folder: str | None


class Done(NamedTuple):
    result: Any
    """A Trial; an entry's warnings, stats and images; or a RecordmillError."""
    payloads: Sequence[bytes]
    """The last ones, so that a small input takes one message."""
    shared: Sequence[Dependency]
    """New ones, on which any later input of this process may depend too."""


def seed_randomness(seed: int, name: str) -> None:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=32).digest()
    # The two have one algorithm, and would draw the same numbers from the same key.
    random.seed(int.from_bytes(digest[:16]))
    np.random.seed(np.frombuffer(digest[16:], "<u4"))


def _random_places() -> tuple[Any, ...]:
    """They change with any draw."""
    own, numpys = random.getstate()[1], cast(Any, np.random.get_state())
    return own[0], own[-1], numpys[1][0], numpys[2]


def _may_pass(error: BaseException) -> bool:
    """Looks through the exceptions in which a library has wrapped the first."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        if isinstance(link, (*_PASSING, SystemExit)) or (isinstance(link, OSError) and link.errno):
            return True
        seen.append(link)
        link = link.__cause__ or link.__context__
    return False


def _loaded(code: Any, config: DatasetConfig) -> Callable[[Sample], Any]:
    if not isinstance(config, BuildConfig) or not config.convert:
        return lambda sample: code(sample, config)
    function: Callable[[Sample], Any] = code.load()
    inspect.signature(function).bind(None)
    return function


class _Conversion:
    def __init__(self, channel: Channel, load: Load) -> None:
        self._channel, self._watcher = channel, Watcher(load.inputs_folder)
        # By call site, whether the converter keeps what it reads there for later inputs.
        self._keeps: dict[Hashable, bool] = {}
        self._has_a_store_client = self._has_used_a_name = False
        with self._watcher.watching() as opened:
            code, self._config = pickle.loads(load.pickled)
            seed_randomness(self._config.seed, "")
            self._convert = _loaded(code, self._config)
        self._table_folder = storage.split(self._config.samples or "")[0] or load.inputs_folder
        channel.send(Done(None, (), [*opened, *self._watcher.new_imports()]))

    def _records(self, each: Input, request: Request) -> Generator[Any, None, None]:
        seed_randomness(self._config.seed, each.name)
        with sample_of(each, self._config, request.temp_folder) as sample:
            seeded = _random_places() if isinstance(sample, Row) else None
            try:
                result = self._convert(sample)
                if isinstance(result, Mapping | Bytes) or hasattr(result, "SerializeToString"):
                    yield result
                elif result is not None:
                    yield from result
            except (RecordmillError, MemoryError):
                raise
            except (Exception, SystemExit) as error:
                remedy = "Mend the input or the converter."
                if _may_pass(error):
                    remedy = f"Check the input, and what the converter needs. {TRIED_AGAIN}"
                reason = f"the converter raised {told(error)}."
                raise InputError(each.path, reason, remedy) from error
            if isinstance(sample, Row):
                self._has_used_a_name = sample.has_told_its_name or _random_places() != seeded

    def _encoded(self, each: Input, records: Iterator[Any], features: Features) -> Done:
        entry = Entry()
        images = ImageStore(each, self._config, entry)
        encoder = Encoder(features, each.path, images.stored)
        last: Sequence[bytes] = ()
        for payloads in runs_of(encoder.payloads(images.watching(records)), len, _MESSAGE_BYTES):
            if last:
                self._channel.send(last)
            last = payloads
        if not last:
            entry.warn(_NO_RECORDS, each.name)
        stats: dict[str, Any] = {"shapes": encoder.shapes, "colours": images.colours}
        if self._has_used_a_name:
            stats[USES_NAME] = True
        return Done((entry.warnings, stats, entry.images), last, ())

    def _attempt(self, each: Input, request: Request) -> Done:
        try:
            with blaming(each.path), contextlib.closing(self._records(each, request)) as records:
                if request.features is None:
                    return Done(trial_of(records, each.path), (), ())
                return self._encoded(each, records, request.features)
        except Exception as error:
            return Done(explain(error), (), ())

    def _learn_what_is_kept(self, each: Input, request: Request, opened: Opened) -> None:
        """A file that is opened for one input may sit in a cache, and shape all that follow.

        So when a line first opens a file, the input is converted again. If the file is then not
        opened again, the converter keeps what that line reads.
        """
        for site in filter(is_at_import, opened.values()):
            self._keeps[site] = True
        unknown = {file.name: site for file, site in opened.items() if site not in self._keeps}
        if not unknown:
            return
        self._channel.send(RESTART_THE_CLOCK)
        with (
            self._watcher.watching(each, request.temp_folder or "") as again,
            contextlib.suppress(Exception),
            contextlib.closing(self._records(each, request)) as records,
        ):
            for _ in records:
                if len(again) >= len(unknown) and unknown.keys() <= {e.name for e in list(again)}:
                    break
        opened_again = {file.name for file in again}
        for file, site in opened.items():
            if file.name in unknown:
                self._keeps[site] = self._keeps.get(site, False) or file.name not in opened_again

    def convert(self, each: Input, request: Request) -> None:
        if not self._has_a_store_client and storage.is_url(each.path):
            # Made here, so that a new version of its packages converts nothing again.
            with contextlib.suppress(RecordmillError, OSError):
                storage.stat(each.path)
            self._watcher.pass_over_imports()
            self._has_a_store_client = True
        with self._watcher.watching(each, request.temp_folder or "") as opened:
            result, payloads, _ = self._attempt(each, request)
        own = self._watcher.named_in_row(each, self._table_folder)
        self._learn_what_is_kept(each, request, opened)
        shared = self._watcher.new_imports()
        for file, site in opened.items():
            (shared if self._keeps[site] else own).append(file)
        if own and isinstance(result, InputError):
            # A reject has no entry that could remember those files.
            remedy = result.reject.remedy.removesuffix(f" {TRIED_AGAIN}")
            result = InputError.of(replace(result.reject, remedy=f"{remedy} {TRIED_AGAIN}"))
        elif own and request.features is not None and not isinstance(result, RecordmillError):
            _, stats, _ = result
            stats["files"] = encode(own)
        self._channel.send(Done(result, payloads, shared))


def serve(channel: Channel) -> None:
    load = channel.receive()
    try:
        conversion = _Conversion(channel, load)
    except (Exception, SystemExit) as error:
        channel.send(Done(RecordmillError(told(error)), (), ()))
        return
    while True:
        request = channel.receive()
        for each in request.inputs:
            conversion.convert(each, request)
