"""What to tell a user of an exception in their own code."""

import linecache
import traceback

from recordmill.jobs.build.sources import is_users

_MOST_CHARACTERS = 300


def told(error: BaseException) -> str:
    """Says what was raised, and at which of the user's own lines."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_filename, line, frame.f_globals)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    others = [each for each in frames if not each[0].startswith(("recordmill.", "importlib"))]
    text = f"{type(error).__name__}: {str(error)[:_MOST_CHARACTERS]}".rstrip(".: ")
    users = [each for each in others if is_users(*each[:2])]
    if others:
        _, path, line, scope = users[-1] if users else others[0]
        text += f", at {path}, line {line}"
        code = linecache.getline(path, line, scope).strip()[:_MOST_CHARACTERS]
        if code:
            text += f": `{code}`"
    return text
