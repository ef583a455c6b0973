"""A converter in a file or a module: its source, a digest of it, and importing it on a worker."""

import ast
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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from recordmill.errors import UsageError, did_you_mean, some_of
from recordmill.formats import storage

_OURS = __name__.partition(".")[0]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    return tuple(os.path.join(path, "") for path in [*paths, site.getusersitepackages()])


def is_users(module: str, path: str | None) -> bool:
    """Tells whether code is the user's own, and not Python's, ours or an installed package's."""
    top = module.partition(".")[0]
    is_known = top == _OURS or top in sys.stdlib_module_names
    return not is_known and not (path or "").startswith(_library_folders())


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


def sources_digest(sources: Iterable[Source]) -> str:
    """Comments and layout do not count."""
    return hashlib.sha256("\0".join(ast.dump(each.tree()) for each in sources).encode()).hexdigest()


class _Loader(importlib.machinery.SourceFileLoader):
    """Imports the text that the run began with, whatever the file holds now."""

    def __init__(self, module: str, source: Source) -> None:
        super().__init__(module, source.path)
        self.source = source

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self.source.text, self.path, "exec", dont_inherit=True)

    def get_data(self, path: str) -> bytes:
        return self.source.text if path == self.path else super().get_data(path)


class _Finder(dict[str, Source]):
    def find_spec(self, module: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if source := self.get(module):
            return importlib.util.spec_from_loader(module, _Loader(module, source))
        # A folder without __init__.py.
        if any(name.startswith(f"{module}.") for name in self):
            spec = importlib.machinery.PathFinder.find_spec(module, *_[:1])
            return spec or importlib.machinery.ModuleSpec(module, None, is_package=True)
        return None


@dataclass(frozen=True)
class SourceCode:
    root: str
    module: str
    function: str
    sources: dict[str, Source]
    """Empty for an installed package, which workers import from their own installation."""
    digest: str

    def load(self) -> Callable[..., Any]:
        for name, source in self.sources.items():
            loader = getattr(present := sys.modules.get(name), "__loader__", None)
            if isinstance(loader, _Loader) or getattr(present, "__file__", None) == source.path:
                del sys.modules[name]
        others = [each for each in sys.meta_path if not isinstance(each, _Finder)]
        sys.meta_path[:] = [_Finder(self.sources), *others]
        if self.sources and self.root not in sys.path and not storage.is_url(self.root):
            sys.path.append(self.root)
        return cast(
            Callable[..., Any], getattr(importlib.import_module(self.module), self.function)
        )


def _find_module(module: str) -> tuple[str, Source]:
    """Looks as `python -m` does, and imports nothing."""
    roots = [os.getcwd()]
    if spec := importlib.util.find_spec(module.partition(".")[0]):
        roots += map(os.path.dirname, spec.submodule_search_locations or [spec.origin or ""])
    for root in roots:
        if source := _source_in(root, module):
            return root, source
    raise UsageError(
        f"--convert: there is no Python module '{module}', here or installed. For a file, give "
        "FILE.py:FUNCTION."
    )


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
        module, (root, source) = place, _find_module(place)
    elif storage.stat(place):
        # Not under the file's name, which may be that of another module.
        module, root = "_converter", storage.split(place)[0]
        source = Source(place, storage.read_bytes(place))
    else:
        raise UsageError(f"--convert: there is no file {place}. Check the path.")
    _check_defines(source, function)
    sources = with_imports(root, module, source)
    travelling = sources if module == "_converter" or is_users(module, source.path) else {}
    return SourceCode(root, module, function, travelling, sources_digest(sources.values()))
