"""Run configs: YAML files whose keys are flags."""

import argparse
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter, ValidationError

from recordmill import storage
from recordmill.errors import UsageError
from recordmill.runners.running import PLAIN_FLAGS

_VARIABLE = re.compile(r"\$(\$\{)|\$\{(\w+)(?::-([^}]*))?\}")
_LINE_LEAD = re.compile(r"^[ \xa0-]*(?:[\w-]+[ \xa0]*:[ \xa0]*)?", re.M)
_MOST_BYTES = 16 << 20
_MOST_DEPTH = 20
_MOST_ALIASED_VALUES = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")


class Setting(NamedTuple):
    value: Any
    file: str


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, as a flag's is. YAML would read `no` and `010` as False and 8."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        # Text pasted from a web page has no-break spaces, which YAML takes for letters.
        text = str(self.buffer)
        self.buffer = _LINE_LEAD.sub(lambda lead: lead[0].replace("\xa0", " "), text)
        self._depth = self._aliased = 0
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measures each node with its aliases written out, which a few lines can make vast."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._depth += 1
        node: Any = None if self._depth > _MOST_DEPTH else super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent) or node is None:
            # A node that is still open has no size yet: the alias lies within it.
            values, depth = self._sizes.get(id(node), (0, _MOST_DEPTH + 1))
            self._aliased += values
        else:
            inner = node.value if isinstance(node, yaml.CollectionNode) else ()
            is_mapping = isinstance(node, yaml.MappingNode)
            sizes = [
                self._sizes[id(each)] for each in (itertools.chain(*inner) if is_mapping else inner)
            ]
            depth = 1 + max((each[1] for each in sizes), default=0)
            self._sizes[id(node)] = 1 + sum(each[0] for each in sizes), depth
        self._depth -= 1
        if self._depth + depth > _MOST_DEPTH or self._aliased > _MOST_ALIASED_VALUES:
            problem = (
                f"it nests over {_MOST_DEPTH} deep, or its aliases repeat over "
                f"{_MOST_ALIASED_VALUES:,} values"
            )
            raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)
        return node

    def construct_document(self, node: Any) -> Any:
        self._flags = node
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = {}
        for key_node, value_node in node.value:
            key = str(key_node.value).strip()
            # Keys further down are data, such as the range `120-135` or a Dataflow label.
            if node is self._flags:
                key = key.lstrip("-").replace("-", "_").lower()
            if key in mapping:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key}' is given twice", key_node.start_mark
                )
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping


def _expand(value: Any, file: str) -> Any:
    """Replaces `${VAR}` and `${VAR:-default}` after parsing, so that their text is never YAML."""

    def replace(found: re.Match[str]) -> str:
        escaped, name, default = found.groups()
        text = escaped or os.environ.get(name) or default
        if text is None:
            raise UsageError(
                f"{file} uses ${{{name}}}, which is not set or is empty. "
                f"Set it, or write ${{{name}:-default}}. $${{{name}}} stands for the text itself."
            )
        return str(text)

    if isinstance(value, list):
        return [_expand(item, file) for item in value if item is not None]
    if isinstance(value, dict):
        return {key: _expand(item, file) for key, item in value.items()}
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value


def _read(file: str) -> dict[str, Any]:
    try:
        text = storage.read_bytes(file, 0, _MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise UsageError(
                f"{file} has over {_MOST_BYTES >> 20} MiB. Give the path of a run config."
            )
        documents = [each for each in yaml.load_all(text, _TextLoader) if each is not None]
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. Give the path of a YAML file.") from error
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{file}, line {line}: {error.problem}. Write one 'key: value' per line, indent with "
            "spaces, and put Windows paths and values with special characters in single quotes."
        ) from error
    if len(documents) > 1 or not all(isinstance(each, dict) for each in documents):
        raise UsageError(f"{file}: expected one set of 'key: value' lines, such as 'seed: 1'.")
    return documents[0] if documents else {}


def read_run_configs(files: Sequence[str]) -> dict[str, Setting]:
    """Merges `files` from left to right. A key without a value goes back to its default."""
    merged = {key: Setting(value, file) for file in files for key, value in _read(file).items()}
    return {key: setting for key, setting in merged.items() if setting.value is not None}


def expanded(setting: Setting) -> Any:
    return _expand(setting.value, setting.file)


def _check_lines(key: str, setting: Setting, *, takes_several: bool) -> None:
    items = setting.value if isinstance(setting.value, list) else [setting.value]
    if len(items) > 1 and not takes_several:
        raise UsageError(f"{setting.file}: {key}: expected one value. Join several with commas.")
    if not all(isinstance(item, str) for item in items):
        raise UsageError(
            f"{setting.file}: {key}: expected text. Put a line in quotes if it starts with '#' or "
            "holds ': '."
        )


def as_beam_args(key: str, setting: Setting, job_keys: Iterable[str]) -> list[str]:
    """Spells a key that is not the job's as a flag of Beam's."""
    if key in PLAIN_FLAGS and isinstance(setting.value, str):
        return [f"--{key}={expanded(setting)}"]
    from recordmill.runners.options import beam_flags, nearest_flag

    action = beam_flags().get(key)
    if action is None:
        suggestion = nearest_flag(key, job_keys)
        raise UsageError(f"{setting.file}: unknown key '{key}'.{suggestion}")
    value = expanded(setting)
    if action.nargs == 0:
        try:
            return [f"--{key}"] if TypeAdapter(bool).validate_python(value) else []
        except ValidationError as error:
            raise UsageError(f"{setting.file}: {key}: expected true or false.") from error
    items = value if isinstance(value, list) else [value]
    if key.startswith("dask_"):
        _check_lines(key, setting, takes_several=isinstance(action, argparse._AppendAction))
    return [f"--{key}={json.dumps(item) if isinstance(item, dict) else item}" for item in items]
