"""The help for a config's fields, from the docstrings below them.

Pydantic can read those too, but does so at import: a fifth of a second for each training script.
"""

import ast
import functools
import inspect
import itertools
import sys

from recordmill.schemas.config import Config


@functools.cache
def _docstrings_in(module: str) -> dict[tuple[str, str], str]:
    """Returns them by the names of the class and the field."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):
        # It was typed into a console, or came without its source.
        return {}
    found = {}
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for pair in itertools.pairwise(owner.body):
            match pair:
                case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                    found[owner.name, field] = inspect.cleandoc(text)
    return found


def description_of(config: type[Config], field: str) -> str:
    stated = config.model_fields[field].description
    if stated:
        return stated
    owner = next(each for each in config.__mro__ if field in inspect.get_annotations(each))
    return _docstrings_in(owner.__module__).get((owner.__name__, field), "")
