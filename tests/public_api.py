"""Lists the public API that the manual shows. `python -m tests.public_api` pins what is new."""

import dataclasses
import importlib
import inspect
import re

from pydantic import BaseModel

from recordmill.cli.flags import job_parser, names_of
from recordmill.schemas.tools import TOOL_CONFIGS
from recordmill.version import VERSION
from tests.helpers import JOBS, ROOT

PINNED = ROOT / "tests/fixtures/public_api.txt"
MODULES = (
    "recordmill",
    "recordmill.loaders",
    "recordmill.tfrecord2idx",
    "recordmill.transforms.sources",
)


MANUAL = " ".join(
    page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
)
# What an earlier manual showed stays public.
SHOWN = set(re.findall(r"\w+", MANUAL)) | set(re.findall(r"^\S+\.(\w+)", PINNED.read_text(), re.M))


def _parameters(name, function):
    """A line for each, so that a new optional one leaves the pinned lines as they are."""
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    yield f"{name} requires {[each.name for each in parameters if each.default is each.empty]}"
    for place, each in enumerate(parameters):
        if each.default is not each.empty or each.kind != each.POSITIONAL_OR_KEYWORD:
            where = "by keyword" if each.kind == each.KEYWORD_ONLY else f"at {place}"
            yield f"{name} takes {each.replace(annotation=each.empty)} {where}"


def _fields(name, model):
    required = [key for key, field in model.model_fields.items() if field.is_required()]
    yield f"{name} requires {required}"
    for key, field in model.model_fields.items():
        is_pinned = not field.is_required() and field.default != VERSION
        default = f"={field.default!r}" if is_pinned else ""
        yield from (f"{name} has {alias}{default}" for alias in names_of(key, field))


def _members(name, thing):
    if inspect.isfunction(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing) and issubclass(thing, BaseModel):
        yield from _fields(name, thing)
    elif inspect.isclass(thing):
        ours = [each for each in thing.__mro__ if each.__module__.startswith("recordmill")]
        is_made = (
            hasattr(thing, "_fields")
            or dataclasses.is_dataclass(thing)
            or "__init__" in vars(thing)
        )
        # Only open_array makes an Array.
        if is_made and not inspect.isabstract(thing) and name != "recordmill.Array":
            yield from _parameters(name, thing)
        for key in sorted({key for each in ours for key in vars(each) if re.match("[a-z]", key)}):
            is_shown = key in SHOWN or key.startswith("get_minibatch_")
            if is_shown and not any(
                key in vars(each) for each in ours[1:] if each.__name__ == "Loader"
            ):
                member = getattr(thing, key)
                yield from (
                    _parameters(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]
                )


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            yield from _members(f"{module.__name__}.{name}", getattr(module, name))
    for job, config in JOBS.items():
        yield (
            f"recordmill {job}: "
            + " ".join(
                sorted(
                    set(
                        re.findall(
                            r"--(?:plan|json|verbose)\b", job_parser(config, job).format_help()
                        )
                    )
                )
            )
            + f", and the fields of {config.__name__}"
        )
    for tool, config in TOOL_CONFIGS.items():
        yield from _fields(f"recordmill {tool}", config)


if __name__ == "__main__":
    old = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*old, *public_api()})))
