"""Making a config, with errors that are told in terms of flags."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from recordmill.errors import UsageError, did_you_mean
from recordmill.schemas.config import Config

AnyConfig = TypeVar("AnyConfig", bound=Config)


def _describe(problem: Mapping[str, Any], sources: Mapping[str, str], fields: Iterable[str]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{message[0].upper()}{message[1:]}."
    name, *inner = problem["loc"]
    where = f"{sources[name]}: {name}" if name in sources else f"--{name}"
    where = "A path" if where == "--paths" else where
    if problem["type"] == "missing":
        return f"{where} lacks '{inner[-1]}'." if inner else f"{where} is required."
    if problem["type"] == "extra_forbidden" and not inner:
        return f"There is no flag {where}.{did_you_mean(name, fields, '--')}"
    given = problem["input"]
    shown = f" (got '{given}')" if isinstance(given, str) and len(given) < 200 else ""
    if problem["type"] == "too_short":
        message = "expected at least one value"
    return f"{where}: {message[0].lower()}{message[1:]}{shown}."


def make_config(
    config: type[AnyConfig], values: Mapping[str, Any], sources: Mapping[str, str]
) -> AnyConfig:
    """Validates `values`. `sources` names the file of each one that did not come from a flag."""
    try:
        return config.model_validate(values)
    except ValidationError as error:
        # One line per field: a list with a bad item is also reported as too short.
        first_problems = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
        lines = [
            _describe(problem, sources, config.model_fields)
            for problem in reversed(first_problems.values())
        ]
        raise UsageError("\n".join(lines)) from error
