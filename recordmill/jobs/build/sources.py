"""A converter in a file or a module: its source, a digest of it, and importing it on a worker."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from recordmill import storage
from recordmill.errors import UsageError, did_you_mean, some_of

# Not the file's own name, which may be that of another module.
_FILE_MODULE = "_converter"
_OURS = __name__.partition(".")[0]


@functools.cache
def library_folders() -> tuple[str, ...]:
    paths = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    return tuple(os.path.join(path, "") for path in [*paths, site.getusersitepackages()])


def is_users(module: str, path: str | None) -> bool:
    """Tells whether code is the user's own, and not Python's, ours or an installed package's."""
    top = module.partition(".")[0]
    is_known = top == _OURS or top in sys.stdlib_module_names
    return not is_known and not (path or "").startswith(library_folders())


class Source(NamedTuple):
    path: str
    text: bytes

    @property
    def is_package(self) -> bool:
        return storage.split(self.path)[1] == "__init__.py"

    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.path)
        except (SyntaxError, ValueError) as error:
            line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
            problem = getattr(error, "msg", error)
            raise UsageError(f"{self.path}{line}: {problem}. Mend the converter.") from error


def _source_in(root: str, module: str) -> Source | None:
    stem = storage.join(root, *module.split("."))
    path = next(filter(storage.stat, [storage.join(stem, "__init__.py"), f"{stem}.py"]), None)
    return Source(path, storage.read_bytes(path)) if path else None


def _imported(module: str, source: Source) -> Iterator[str]:
    """Yields every name that an import statement may mean as a module, and its packages."""
    package = module if source.is_package else module.rpartition(".")[0]
    names = [module]
    for node in ast.walk(source.tree()):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(
            package
        ):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    for name in names:
        yield from itertools.accumulate(name.split("."), "{}.{}".format)


def with_imports(root: str, module: str, source: Source) -> dict[str, Source]:
    """Returns a module, and those below `root` that it imports, at any remove."""
    sources, waiting, tried = {module: source}, [module], {module}
    top = module.partition(".")[0]
    while waiting:
        importer = waiting.pop()
        for name in sorted(set(_imported(importer, sources[importer])) - tried):
            tried.add(name)
            is_near = name.partition(".")[0] == top or is_users(name, storage.join(root, ""))
            if is_near and (found := _source_in(root, name)):
                sources[name] = found
                waiting.append(name)
    return sources


class _Loader(importlib.machinery.SourceFileLoader):
    """Imports the text that the run began with, whatever the file holds now."""

    def __init__(self, module: str, source: Source) -> None:
        super().__init__(module, source.path)
        self.source = source

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self.source.text, self.path, "exec", dont_inherit=True)

    def get_data(self, path: str) -> bytes:
        return self.source.text if path == self.path else super().get_data(path)


def is_sent_with_the_run(loader: object) -> bool:
    """Tells whether a module with this loader is part of the converter's digest."""
    return isinstance(loader, _Loader)


class _Finder(dict[str, Source]):
    def find_spec(self, module: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        source = self.get(module)
        if source:
            return importlib.util.spec_from_loader(module, _Loader(module, source))
        # A folder without __init__.py.
        if any(name.startswith(f"{module}.") for name in self):
            spec = importlib.machinery.PathFinder.find_spec(module, *_[:1])
            return spec or importlib.machinery.ModuleSpec(module, None, is_package=True)
        return None


@dataclass(frozen=True)
class Modules:
    """The user's modules as they were when the run began."""

    sources: dict[str, Source] = field(default_factory=dict)
    """Not those of an installed package, which workers import from their own installation."""
    roots: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)

    def add(self, root: str, module: str, source: Source) -> None:
        sources = with_imports(root, module, source)
        trees = "\0".join(ast.dump(each.tree()) for each in sources.values())
        # Of the syntax trees, so that comments and layout do not count.
        self.digests.append(hashlib.sha256(trees.encode()).hexdigest())
        if module == _FILE_MODULE or is_users(module, source.path):
            self.sources.update(sources)
            self.roots.append(root)

    def install(self) -> None:
        for name, source in self.sources.items():
            present = sys.modules.get(name)
            loader = getattr(present, "__loader__", None)
            if isinstance(loader, _Loader) or getattr(present, "__file__", None) == source.path:
                del sys.modules[name]
        others = [each for each in sys.meta_path if not isinstance(each, _Finder)]
        sys.meta_path[:] = [_Finder(self.sources), *others]
        sys.path += [
            root for root in self.roots if root not in sys.path and not storage.is_url(root)
        ]


@dataclass(frozen=True)
class SourceCode:
    module: str
    function: str
    modules: Modules
    digest: str

    def load(self) -> Callable[..., Any]:
        self.modules.install()
        return cast(
            Callable[..., Any], getattr(importlib.import_module(self.module), self.function)
        )


def find_module(module: str) -> tuple[str, Source] | None:
    """Returns its root folder and its source. Looks as `python -m` does, and imports nothing."""
    roots = [os.getcwd()]
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(module.partition(".")[0])
        if spec:
            roots += map(os.path.dirname, spec.submodule_search_locations or [spec.origin or ""])
    return next(((root, source) for root in roots if (source := _source_in(root, module))), None)


def _check_defines(source: Source, function: str) -> None:
    names = {
        getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "id", "")
        for node in ast.walk(source.tree())
    }
    if not names & {function, "*", "__getattr__"}:
        defined = [each.name for each in source.tree().body if isinstance(each, ast.FunctionDef)]
        hint = did_you_mean(function, defined) or f" It has {some_of(defined, 10) or 'none'}."
        raise UsageError(f"--convert: {source.path} has no function '{function}'.{hint}")


def read_source_code(convert: str) -> SourceCode:
    """Runs none of it, so that an output that is up to date costs no import."""
    place, _, function = convert.rpartition(":")
    if not place.lower().endswith(".py"):
        found = find_module(place)
        if not found:
            raise UsageError(
                f"--convert: there is no Python module '{place}', here or installed. For a file, "
                "give FILE.py:FUNCTION."
            )
        module, (root, source) = place, found
    elif storage.stat(place):
        module, root = _FILE_MODULE, storage.split(place)[0]
        source = Source(place, storage.read_bytes(place))
    else:
        raise UsageError(f"--convert: there is no file {place}. Check the path.")
    _check_defines(source, function)
    modules = Modules()
    modules.add(root, module, source)
    return SourceCode(module, function, modules, *modules.digests)
