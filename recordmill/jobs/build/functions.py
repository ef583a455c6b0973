"""A converter that is given as a function, as from a notebook: a copy of it, and a digest."""

import dis
import functools
import hashlib
import importlib.util
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import cloudpickle

from recordmill.errors import UsageError
from recordmill.jobs.build.sources import Modules, find_module, is_users


def _is_users_module(name: str | None) -> bool:
    return is_users(name or "__main__", getattr(sys.modules.get(name or ""), "__file__", None))


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _imported(code: types.CodeType, package: str) -> Iterator[str]:
    """Yields every name that an import within a function may mean as a module."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            base = importlib.util.resolve_name("." * level.argval + step.argval, package)
            yield base
            yield from (f"{base}.{name}" for name in names.argval or ())
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imported(constant, package)


def _library_wrapper(thing: Any) -> list[Any] | None:
    """Returns what counts of a function under `functools.cache` or the like.

    For anything else it returns None, and all of that object's state counts.
    """
    if not callable(thing) or isinstance(thing, types.MethodType | functools.partial):
        return None
    if not hasattr(thing, "__wrapped__") or _is_users_module(type(thing).__module__):
        return None
    # The rest is the library's caches, which differ from one call to the next.
    settings = {
        name: value
        for name, value in getattr(thing, "__dict__", {}).items()
        if not name.startswith("_") and isinstance(value, int | float | str | bytes | tuple)
    }
    return [thing.__wrapped__, settings]


class _Digester(pickle.Pickler):
    """Sums up the user's code and the values that it uses. Nothing ever loads this pickle.

    File names and line numbers are left out, since they change whenever a cell is run again.
    """

    def __init__(self) -> None:
        self.digest, self.files, self._seen = hashlib.sha256(), set[str](), dict[int, Any]()
        self.imports = Modules()
        super().__init__(types.SimpleNamespace(write=self.digest.update), protocol=4)
        # Without the memo, by which equal values differ if one is the same object twice.
        self.fast = True

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, set | frozenset):
            return sorted(thing, key=repr)
        if isinstance(thing, types.CodeType):
            self.files.add(thing.co_filename)
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_exceptiontable
        if isinstance(thing, types.ModuleType):
            if id(thing) in self._seen or not _is_users_module(thing.__name__):
                return thing.__name__
            self._seen[id(thing)] = thing
            # As it is in memory, since that is what runs, whatever its file holds by now.
            return {name: each for name, each in vars(thing).items() if not name.startswith("__")}
        if isinstance(thing, staticmethod | classmethod):
            return [thing.__func__]
        if isinstance(thing, property):
            return [thing.fget]
        if not isinstance(thing, types.FunctionType | type):
            return _library_wrapper(thing)
        name = f"{thing.__module__}.{thing.__qualname__}"
        if id(thing) in self._seen:
            return name
        if not _is_users_module(thing.__module__):
            if not isinstance(thing, types.FunctionType) or "<locals>" not in name:
                return name
            # A library made it from the user's arguments, as a decorator does.
            self._seen[id(thing)] = thing
            return name, [cell.cell_contents for cell in thing.__closure__ or ()]
        self._seen[id(thing)] = thing
        if isinstance(thing, type):
            own = vars(thing).items()
            return thing.__bases__, {
                name: each
                for name, each in own
                if isinstance(each, types.FunctionType)
                or not (name.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(each))
            }
        for name in _imported(thing.__code__, thing.__globals__.get("__package__") or ""):
            found = find_module(name)
            if found and is_users(name, found[1].path):
                self.imports.add(found[0], name, found[1])
        names = dict.fromkeys(_names_used(thing.__code__))
        used = {name: thing.__globals__[name] for name in names if name in thing.__globals__}
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used, vars(thing)


@dataclass(frozen=True)
class FunctionCode:
    pickled: bytes
    lines: dict[str, list[str]]
    """Of the cells or files that hold it, for a reject to quote."""
    imports: Modules
    """What it imports when it runs."""
    digest: str

    def load(self) -> Callable[..., Any]:
        self.imports.install()
        for name, lines in self.lines.items():
            if not os.path.exists(name):
                linecache.cache[name] = 0, None, lines, name
        return cast(Callable[..., Any], pickle.loads(self.pickled))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        # A cached function would go by its name, which a worker cannot find in a notebook.
        if isinstance(thing, functools._lru_cache_wrapper) and _is_users_module(thing.__module__):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        # With its file's name, for a reject to give.
        if isinstance(thing, types.CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def _pickled_whole(function: Callable[..., Any]) -> bytes:
    """Takes along what it uses of the user's own modules, which a cluster's workers lack."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType
        and module.__name__ == name not in registered
        and str(vars(module).get("__file__")).endswith(".py")
        and _is_users_module(name)
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        buffer = io.BytesIO()
        _Pickler(buffer).dump(function)
        return buffer.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def copy_function(function: Callable[..., Any]) -> FunctionCode:
    try:
        pickled = _pickled_whole(function)
    except Exception as error:
        raise UsageError(
            f"The converter cannot be sent to the workers: {error}. Open files, locks and "
            "connections inside it, or put it in a file and give convert='FILE.py:FUNCTION'."
        ) from error
    digester = _Digester()
    try:
        digester.dump(function)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError):
        # As for a value that holds itself. Better to rebuild every time than to miss a change.
        digester.digest.update(os.urandom(16))
    digester.digest.update("".join(digester.imports.digests).encode())
    lines = {name: linecache.getlines(name) for name in digester.files}
    return FunctionCode(pickled, lines, digester.imports, digester.digest.hexdigest())
