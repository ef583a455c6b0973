"""Running a user's converter on one input."""

import inspect
import linecache
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.converting import one_by_one
from recordmill.engine.entries import Entry
from recordmill.engine.parts import Batch
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.errors import TRY_AGAIN, InputError, RecordmillError
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.jobs.build.encoding import Encoder
from recordmill.jobs.build.functions import FunctionCode
from recordmill.jobs.build.images import ImageStore
from recordmill.jobs.build.samples import Sample, sample_of
from recordmill.jobs.build.sources import SourceCode, is_users
from recordmill.schemas.build import BuildConfig

_MOST_CHARACTERS = 300
_NO_RECORDS = "The converter gave no record for some inputs."
_LOADING = threading.Lock()

Convert = Callable[[Sample, Any], Any]


def told(error: BaseException) -> str:
    """Says what was raised, and at which of the user's own lines."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_filename, line, frame.f_globals)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    others = [each for each in frames if not each[0].startswith(("recordmill.", "importlib"))]
    text = f"{type(error).__name__}: {str(error)[:_MOST_CHARACTERS]}".rstrip(".: ")
    for _, path, line, scope in [each for each in others if is_users(*each[:2])][-1:] or others[:1]:
        code = linecache.getline(path, line, scope).strip()[:_MOST_CHARACTERS]
        text += f", at {path}, line {line}" + f": `{code}`" * bool(code)
    return text


class UserCode:
    """Loads a converter once in each worker."""

    def __init__(self, code: SourceCode | FunctionCode) -> None:
        self._code = code
        self._function: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._code,)

    def loaded(self, config: BuildConfig) -> Callable[..., Any]:
        with _LOADING:
            try:
                if self._function is None:
                    inspect.signature(function := self._code.load()).bind(None)
                    self._function = function
            except (Exception, SystemExit) as error:
                raise RecordmillError(
                    f"The converter {config.convert} cannot be used: {told(error)}. It must take "
                    "one argument, the sample, and every worker needs what it imports."
                ) from error
        return self._function

    def __call__(self, sample: Sample, config: BuildConfig) -> Any:
        return self.loaded(config)(sample)


def load_converter(plan: Plan[Any]) -> None:
    if isinstance(plan.context, UserCode):
        plan.context.loaded(plan.config)


def records_of(each: Input, plan: Plan[Any], temp_folder: str | None = None) -> Iterator[Any]:
    with sample_of(each, plan.config, temp_folder) as sample:
        try:
            result = plan.context(sample, plan.config)
            is_one = isinstance(result, Mapping | Bytes) or hasattr(result, "SerializeToString")
            yield from [result] if is_one else () if result is None else result
        except (RecordmillError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            may_pass = isinstance(error, OSError) and error.errno
            remedy = TRY_AGAIN if may_pass else "Mend the input or the converter."
            raise InputError(each.path, f"the converter raised {told(error)}.", remedy) from error


def convert_samples(unit: Unit, run: Run, tally: Tally) -> Iterable[Batch]:
    def convert(each: Input, plan: Plan[Any], entry: Entry) -> Iterator[bytes]:
        run.events.working_on(each.path)
        images = ImageStore(each, plan.config, entry)
        encoder = Encoder(plan.features or {}, each.path, images.stored)
        payloads = encoder.payloads(images.watching(records_of(each, plan, run.temp_folder)))
        if (first := next(payloads, None)) is None:
            entry.remark(_NO_RECORDS, each.name)
        else:
            yield first
            yield from payloads
        entry.facts = {"shapes": encoder.shapes, "colours": images.colours}

    return one_by_one(convert)(unit, run, tally)
