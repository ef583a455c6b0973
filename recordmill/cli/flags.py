"""Flags made from a job's config."""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from recordmill.cli.docstrings import description_of
from recordmill.errors import UsageError, did_you_mean
from recordmill.schemas.config import (
    Bound,
    Config,
    Cumulative,
    JobConfig,
    Operational,
    Positional,
    Several,
    choices_of,
)
from recordmill.schemas.splits import SplitConfig
from recordmill.schemas.validation import AnyConfig, make_config

_BEAM_HELP = (
    "Beam's flags pass through, such as --runner DaskRunner. By default the job runs on this "
    "machine, on all cores; --direct_num_workers N sets their number. Flags may be written with "
    "hyphens in place of underscores."
)
_GROUPS = _MAIN, _OWN, _SPLITS, _OUTPUT, _RUN = (
    "main flags",
    "more flags of this job",
    "splits and the samples table",
    "shards and their order",
    "the run and its limits",
)
_OUTPUT_FIELDS = ("shards", "shard_size", "compression", "shuffle", "seed")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Else argparse takes a list that starts with a negative number for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")


class _Once(argparse.Action):
    """argparse would keep the last value of a repeated flag, and drop the others unsaid."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        value = self.const if self.nargs == 0 else values
        earlier = getattr(namespace, self.dest, value)
        if earlier != value:
            raise UsageError(
                f"--{self.dest} is given twice, as {earlier} and as {value}. Give one."
            )
        setattr(namespace, self.dest, value)


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(
            namespace, self.dest, values if earlier in (None, values) else f"{earlier},{values}"
        )


def add_display_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("display")
    group.add_argument("--json", action="store_true", help="Print the result as JSON.")
    group.add_argument("--verbose", action="store_true", help="Show Beam's log and tracebacks.")


def _help(config: type[Config], name: str) -> str:
    field = config.model_fields[name]
    text = " ".join(description_of(config, name).split()).replace("%", "%%")
    if field.is_required():
        return f"{text} Required."
    if field.default_factory or field.default in (None, ()) or field.default is False:
        return text
    shown = "on" if field.default is True else getattr(field.default, "value", field.default)
    shown = ",".join(map(str, shown)) if isinstance(shown, list | tuple) else shown
    return f"{text} Default: {shown:{',' if type(shown) is int else ''}}."


def _add_field(group: Any, hidden: Any, config: type[Config], name: str) -> None:
    field, meaning = config.model_fields[name], _help(config, name)
    common: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
    grows = Cumulative in field.metadata or typing.get_origin(field.annotation) in (list, set)
    common["action"] = _Joined if grows else _Once
    if Several in field.metadata:
        common |= {"nargs": "+", "action": "extend"}
    if field.annotation in (bool, bool | None) or isinstance(field.default, bool):
        common |= {"nargs": "?", "const": True}
        off = common | {"nargs": 0, "const": False}
        words = [
            word for each in typing.get_args(field.annotation) for word in typing.get_args(each)
        ]
        group.add_argument(f"--{name}", metavar="|".join(["BOOL", *words]), help=meaning, **common)
        for flag in {f"--no{dash}{spelling}" for dash in "-_" for spelling in _spellings(name)}:
            hidden.add_argument(flag, help=argparse.SUPPRESS, **off)
    else:
        metavar = "|".join(choices_of(field.annotation)) or name.rpartition("_")[2].upper()
        group.add_argument(f"--{name}", metavar=metavar, help=meaning, **common)
    for spelling in {each for alias in names_of(name, field) for each in _spellings(alias)} - {
        name
    }:
        hidden.add_argument(f"--{spelling}", help=argparse.SUPPRESS, **common)


def names_of(name: str, field: FieldInfo) -> list[str]:
    """Returns a field's name, and any other that a replaced script had for it."""
    alias = field.validation_alias
    return list(map(str, alias.choices)) if isinstance(alias, AliasChoices) else [name]


def _spellings(name: str) -> set[str]:
    return {name, name.replace("_", "-")}


def positional_fields(config: type[Config]) -> dict[str, FieldInfo]:
    return {
        name: field for name, field in config.model_fields.items() if Positional in field.metadata
    }


def _metavar(name: str, field: FieldInfo) -> str:
    return (
        name.upper() if field.annotation in (str, int) else f"{name.upper().removesuffix('S')}..."
    )


class _KeepingExamples(argparse.HelpFormatter):
    """Wraps each paragraph by itself, and leaves an indented one on its line, to be copied."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        paragraphs = text.split("\n\n")
        return "\n\n".join(e if e.startswith("  ") else fill(e, width, indent) for e in paragraphs)


def _group_of(name: str, config: type[JobConfig]) -> str:
    field = config.model_fields[name]
    if field.is_required() or f"--{name}" in config.example.split():
        return _MAIN
    if Operational in field.metadata or Bound in field.metadata:
        return _RUN
    if name in _OUTPUT_FIELDS:
        return _OUTPUT
    if issubclass(config, SplitConfig) and name in SplitConfig.__annotations__:
        return _SPLITS
    return _OWN


def job_parser(config: type[JobConfig], prog: str) -> Parser:
    """Leaves positional arguments, since only Beam knows which of its flags take a value."""
    positional = {
        _metavar(name, field): description_of(config, name)
        for name, field in positional_fields(config).items()
    }
    paragraphs = [" ".join((config.__doc__ or "").split())]
    if config.example:
        paragraphs.append(f"  {prog} {config.example}")
    paragraphs += (f"{name}: {meaning}" for name, meaning in positional.items())
    parser = Parser(
        prog=prog,
        usage=" ".join(["%(prog)s", *positional, "[flags]"]),
        description="\n\n".join(paragraphs),
        epilog=f"{_BEAM_HELP} --no-NAME turns a switch off.",
        formatter_class=_KeepingExamples,
        add_help=False,
    )
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    groups[_RUN].add_argument(
        "--plan", action="store_true", help="Check the inputs and print what to expect."
    )
    fields, own = config.model_fields, config.__annotations__
    for name in sorted(fields, key=lambda name: (not fields[name].is_required(), name not in own)):
        if Positional not in fields[name].metadata:
            _add_field(groups[_group_of(name, config)], parser, config, name)
    add_display_flags(parser)
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    return parser


def tool_parser(config: type[Config], command: str) -> Parser:
    parser = Parser(prog=f"recordmill {command}", description=config.__doc__)
    for name, field in config.model_fields.items():
        if Positional in field.metadata:
            count: Any = None if field.annotation in (str, int) else "+"
            metavar = _metavar(name, field).rstrip(".")
            parser.add_argument(
                name, nargs=count, metavar=metavar, help=description_of(config, name)
            )
        else:
            _add_field(parser, parser, config, name)
    add_display_flags(parser)
    return parser


def parse_tool(
    config: type[AnyConfig], command: str, words: Sequence[str]
) -> tuple[AnyConfig, bool]:
    """Returns the config of a command that is not a job, and whether --json is on."""
    parsed, unknown = tool_parser(config, command).parse_known_intermixed_args(words)
    if unknown:
        flags = [*config.model_fields, "json", "verbose"]
        hint = did_you_mean(unknown[0].lstrip("-").partition("=")[0], flags, "--")
        raise UsageError(f"Unexpected argument '{unknown[0]}'.{hint}")
    values = {name: value for name, value in vars(parsed).items() if name in config.model_fields}
    return make_config(config, values, {}), parsed.json
