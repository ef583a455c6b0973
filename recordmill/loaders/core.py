"""What all loaders share: the configured stream, labels, and the TensorFlow side."""

import abc
import copy
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError, import_tensorflow
from recordmill.loaders.streams import (
    Arrays,
    Draw,
    Order,
    Position,
    Stream,
    end_of_data,
    read_ahead,
)
from recordmill.reading.stored import StoredFile, common_version, content_digest, way_back
from recordmill.schemas.pyramids import is_side

_STATE_VERSION = 1
_MOST_AHEAD_BYTES = 256 << 20
# For less, handing a batch to a thread costs more than reading it.
_LEAST_THREADED_BYTES = 1 << 20
Spec = list[tuple[tuple[int, ...], str]]
"""The shape and type of one item of each array in a batch."""


def _uncopied_dataset(batches: Callable[[], Stream], shapes: Sequence[tuple[Any, str]]) -> Any:
    """`from_generator` copies what it is given twice, so it gets only a ticket for each batch."""
    tf, waiting, numbers = import_tensorflow(), dict[int, Arrays](), itertools.count()

    def tickets() -> Iterator[int]:
        for batch in batches():
            waiting[number := next(numbers)] = batch
            try:
                yield number
            finally:
                waiting.pop(number, None)

    def redeemed(ticket: Any) -> tuple[Any, ...]:
        dtypes = [tf.as_dtype(dtype) for _, dtype in shapes]
        tensors = tf.numpy_function(lambda number: waiting.pop(int(number)), [ticket], dtypes)
        for tensor, (shape, _) in zip(tensors, shapes, strict=True):
            tensor.set_shape(shape)
        return tuple(tensors)

    signature = tf.TensorSpec((), tf.int64)
    return tf.data.Dataset.from_generator(tickets, output_signature=signature).map(redeemed)


class Loader(abc.ABC):
    """Serves batches of channels-first images with their labels, at any level of detail.

    At level of detail `lod`, an image's side is `resolution >> lod`. This class is public for its
    methods and for annotations. Its constructor is not: make one of the datasets.
    """

    def __init__(
        self,
        shape: Sequence[int],
        lods: Collection[int],
        labels: NDArray[Any],
        order: Order,
        *,
        dtype: str = "uint8",
        num_threads: int = 1,
        prefetch_mb: float = 0,
    ) -> None:
        if num_threads < 1 or prefetch_mb < 0:
            raise ValueError("num_threads must be at least 1, and prefetch_mb not negative")
        self.shape = list(shape)
        self.resolution = self.shape[-1]
        self.resolution_log2 = self.resolution.bit_length() - 1
        self.dtype = dtype
        self.dynamic_range = [0, 255]
        self.label_size: int = labels.shape[1]
        self.label_dtype: str = labels.dtype.name
        self._lods, self._labels, self._order = sorted(lods), labels, order
        self._threads, self._ahead_bytes = num_threads, min(prefetch_mb * 2**20, _MOST_AHEAD_BYTES)
        self._label_chance = np.random.default_rng([order.seed, order.worker_index])
        self._starts = 0
        self._configured: Position | None = None
        self._iterated: Position | None = None
        self._to_resume: Position | None = None
        self._streams: dict[str, Stream] = {}
        self._stored: list[StoredFile] = []

    @property
    def version(self) -> int | None:
        """That of the dataset, which the loader stays with. None for other tools' files."""
        return common_version(self._stored)

    @abc.abstractmethod
    def _images(self, lod: int, draw: Draw) -> NDArray[Any]:
        """May be called from several threads."""

    def _spec(self, lod: int) -> Spec:
        side = self.resolution >> lod
        return [
            ((self.shape[0], self.shape[1] >> lod, side), self.dtype),
            ((self.label_size,), self.label_dtype),
        ]

    def _is_slow(self, minibatch_size: int, lod: int) -> bool:
        return minibatch_size * math.prod(self._spec(lod)[0][0]) >= _LEAST_THREADED_BYTES

    def _read(self, lod: int, draw: Draw) -> Arrays:
        return self._images(lod, draw), np.asarray(self._labels[draw.rows])

    def _new_position(
        self, minibatch_size: int, lod: int, *, drop_remainder: bool = False
    ) -> Position:
        self._starts += 1
        return Position(minibatch_size, lod, self._starts - 1, drop_remainder=drop_remainder)

    def _open_streams(self, at: Position) -> dict[str, Stream]:
        """A batch is the next arrays of each stream in turn. Nothing is read until one is asked."""
        minibatch_size, lod, taken = at.minibatch_size, at.lod, at.taken.get("images", 0)
        draws = self._order.draws(
            len(self._labels), minibatch_size, (at.start,), taken, drop_remainder=at.drop_remainder
        )
        size = minibatch_size * math.prod(self._spec(lod)[0][0])
        ahead = min(int(self._ahead_bytes // size), self._threads + 1) * self._is_slow(
            minibatch_size, lod
        )
        return {
            "images": read_ahead(functools.partial(self._read, lod), draws, self._threads, ahead)
        }

    def _checked(self, minibatch_size: int, lod: float) -> tuple[int, int]:
        if minibatch_size < 1 or math.floor(lod) not in self._lods:
            raise ValueError(
                f"minibatch_size must be at least 1 and lod one of {self._lods}; got "
                f"{minibatch_size} and {lod}"
            )
        return int(minibatch_size), math.floor(lod)

    def configure(self, minibatch_size: int, lod: float = 0) -> None:
        """Restarts the stream, in a new order, if the size or the level of detail has changed."""
        wanted, now = self._checked(minibatch_size, lod), self._configured
        if not now or wanted != (now.minibatch_size, now.lod):
            position = self._new_position(*wanted)
            self._streams = self._open_streams(position)
            self._configured = position

    def _identity(self) -> dict[str, Any]:
        """All that a position means nothing without."""
        sizes = {"items": len(self._labels), "shape": list(self.shape)}
        return {"loader": type(self).__name__, **sizes, **dataclasses.asdict(self._order)}

    def _data(self) -> dict[str, str] | None:
        if not self.version:
            return None
        return {"content": content_digest(self._stored), "way_back": way_back(self._stored)}

    def get_state(self) -> dict[str, Any]:
        """Returns the loader's place in the data, as plain values that JSON can hold."""
        iterated = self._to_resume or self._iterated
        return {
            "version": _STATE_VERSION,
            "of": self._identity(),
            "data": self._data(),
            "starts": self._starts,
            "configured": self._configured and dataclasses.asdict(self._configured),
            "iterated": iterated and dataclasses.asdict(iterated),
            # As text, since JSON readers round a number of 128 bits.
            "labels": json.dumps(self._label_chance.bit_generator.state),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from where `get_state` was called, in a loader with the same arguments."""
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise ValueError("this is not a state from get_state, or is from a newer recordmill")
        saved, data = state.get("data"), self._data()
        if saved and data and saved["content"] != data["content"]:
            raise ValueError(f"The state is of other data. {saved['way_back']}")
        for name, ours in self._identity().items():
            its = state["of"].get(name)
            if its != ours:
                raise ValueError(f"the state's {name} is {its}, but this loader's is {ours}")
        configured, self._to_resume = (
            state[key] and Position(**copy.deepcopy(state[key]))
            for key in ("configured", "iterated")
        )
        self._streams = self._open_streams(configured) if configured else {}
        self._starts, self._configured, self._iterated = state["starts"], configured, None
        self._label_chance.bit_generator.state = json.loads(state["labels"])

    def _next(self, *names: str) -> Arrays:
        if not self._configured:
            raise RuntimeError("Call configure(minibatch_size, lod) first.")
        try:
            parts = [next(self._streams[name]) for name in names or self._streams]
        except StopIteration:
            raise end_of_data() from None
        except BaseException:
            # A generator that has failed would pass for one that has ended.
            self._configured = None
            raise
        self._configured.advance(names or self._streams)
        return tuple(itertools.chain(*parts))

    def _tensors(
        self, arrays: Callable[[], Arrays], spec: Spec, rows: int | None = None
    ) -> tuple[Any, ...]:
        """In a `tf.function`, makes a step that calls `arrays` each time that it runs."""
        tf = import_tensorflow()
        if tf.executing_eagerly():
            return tuple(map(tf.convert_to_tensor, arrays()))

        def arrays_or_stop(*_: Any) -> Arrays:
            try:
                return arrays()
            except tf.errors.OutOfRangeError as error:
                raise StopIteration(error.message) from None

        tensors = tf.numpy_function(arrays_or_stop, [], [tf.as_dtype(dtype) for _, dtype in spec])
        for tensor, (shape, _) in zip(tensors, spec, strict=True):
            # The sides stay open, so that one trace serves every level of detail.
            tensor.set_shape([rows, shape[0], *[None] * len(shape[1:])])
        return tuple(tensors)

    def get_minibatch_np(self, minibatch_size: int, lod: float = 0) -> Arrays:
        """Configures, and returns the next images and labels. Raises OutOfRangeError at the end."""
        self.configure(minibatch_size, lod)
        return self._next()

    def get_minibatch_tf(self) -> tuple[Any, ...]:
        """Returns the next batch of the configured stream as tensors, in a `tf.function` too."""
        return self._tensors(self._next, self._spec(0))

    def as_tf_dataset(
        self, minibatch_size: int, lod: float = 0, *, drop_remainder: bool = False
    ) -> Any:
        """Returns a `tf.data.Dataset` with a stream of its own, in a new order for each iterator.

        Its shapes are static, but for the batch's size where the last batch may be short.
        """
        tf = import_tensorflow()
        size, level = self._checked(minibatch_size, lod)
        rows = size if self._order.repeat or drop_remainder else None

        def batches() -> Stream:
            saved, self._to_resume = self._to_resume, None
            if saved and (saved.minibatch_size, saved.lod) == (size, level):
                at = dataclasses.replace(saved, drop_remainder=drop_remainder)
            else:
                at = self._new_position(size, level, drop_remainder=drop_remainder)
            self._iterated = at
            for parts in zip(*(streams := self._open_streams(at)).values(), strict=False):
                at.advance(streams)
                yield tuple(itertools.chain(*parts))
            self._iterated = None

        options = tf.data.Options()
        # Else TensorFlow takes batches ahead of its own accord, which `get_state` would count.
        options.experimental_optimization.inject_prefetch = False
        shapes = [((rows, *shape), dtype) for shape, dtype in self._spec(level)]
        return _uncopied_dataset(batches, shapes).with_options(options)

    def get_random_labels_np(self, minibatch_size: int) -> NDArray[Any]:
        """Returns rows of labels, drawn uniformly with replacement. The stream does not move."""
        return np.asarray(
            self._labels[self._label_chance.integers(0, len(self._labels), minibatch_size)]
        )

    def get_random_labels_tf(self, minibatch_size: Any) -> Any:
        """The same as a tensor. `minibatch_size` may be a tensor too."""
        tf = import_tensorflow()
        labels = tf.numpy_function(
            self.get_random_labels_np, [minibatch_size], tf.as_dtype(self.label_dtype)
        )
        return tf.ensure_shape(labels, [tf.get_static_value(minibatch_size), self.label_size])

    def close(self) -> None:
        """Stops the threads. The loader can be configured again."""
        self._streams, self._configured = {}, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def check_resolution(resolution: int) -> None:
    if not is_side(resolution):
        raise RecordmillError(f"resolution must be a power of two from 4 up, not {resolution}.")


class SyntheticDataset(Loader):
    """Yields zeros for ever. Override `_generate_images` and `_generate_labels` for more."""

    def __init__(
        self,
        resolution: int = 1024,
        num_channels: int = 3,
        dtype: str = "uint8",
        dynamic_range: Sequence[int] = (0, 255),
        label_size: int = 0,
        label_dtype: str = "float32",
    ) -> None:
        check_resolution(resolution)
        shape, labels = (
            (num_channels, resolution, resolution),
            np.zeros((1024, label_size), label_dtype),
        )
        super().__init__(
            shape, range(resolution.bit_length()), labels, Order(repeat=True), dtype=dtype
        )
        self.dynamic_range = list(dynamic_range)

    def _generate_images(self, minibatch: int, lod: int, shape: list[int]) -> Any:
        return np.zeros([minibatch, *shape], self.dtype)

    def _generate_labels(self, minibatch: int) -> Any:
        return np.zeros([minibatch, self.label_size], self.label_dtype)

    def _images(self, lod: int, draw: Draw) -> NDArray[Any]:
        return np.asarray(
            self._generate_images(len(draw.rows), lod, list(self._spec(lod)[0][0])), self.dtype
        )

    def _read(self, lod: int, draw: Draw) -> Arrays:
        return self._images(lod, draw), self.get_random_labels_np(len(draw.rows))

    def get_random_labels_np(self, minibatch_size: int) -> NDArray[Any]:
        return np.asarray(self._generate_labels(int(minibatch_size)), self.label_dtype)
