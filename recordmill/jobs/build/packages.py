"""From an imported module to what tells its version."""

import functools
import importlib.metadata
import os
import sys

from recordmill.jobs.build.dependencies import FILE, PACKAGE, Dependency, look_at
from recordmill.jobs.build.sources import is_sent_with_the_run, is_users

# These carry the converter, its config and its inputs, and shape no record.
_CARRIERS = {"recordmill", "cloudpickle", "pydantic", "pydantic_core", "boto3", "botocore"}


def _provides(distribution: importlib.metadata.Distribution, top: str) -> bool:
    if top in (distribution.read_text("top_level.txt") or "").split():
        return True
    files = "\n" + (distribution.read_text("RECORD") or "")
    return f"\n{top}/" in files or f"\n{top}." in files


@functools.cache
def _packages(top: str, root: str) -> list[Dependency]:
    """`importlib.metadata.packages_distributions` would take a second in a large environment."""
    found = list(importlib.metadata.distributions(name=top, path=[root]))
    if not found:
        found = [e for e in importlib.metadata.distributions(path=[root]) if _provides(e, top)]
    headers = [each.metadata for each in found]
    return [Dependency(PACKAGE, each["Name"], each["Version"]) for each in headers if each["Name"]]


def dependencies_of(name: str) -> list[Dependency]:
    """Returns a module's installed distributions, or else its file."""
    top = name.partition(".")[0]
    if top in _CARRIERS or top in sys.stdlib_module_names:
        return []
    # Not getattr, which would wake a lazy module.
    try:
        scope = object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return []
    path = scope.get("__file__")
    if not isinstance(path, str) or is_sent_with_the_run(scope.get("__loader__")):
        return []
    if scope.get("__name__") != name:
        # An alias. The module counts under its own name.
        return []
    root = os.path.dirname(path)
    for _ in range(name.count(".") + ("__path__" in scope)):
        root = os.path.dirname(root)
    packages = _packages(top, root)
    if packages or not is_users(name, path):
        return packages
    return [look_at(FILE, path)]
