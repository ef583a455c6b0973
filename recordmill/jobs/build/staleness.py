"""Whether earlier records still hold, given what their converter opened and imported.

An entry's facts have under "files" what that input alone used. What all may depend on is under
"shared" until the commit, so that a stopped run's work can be judged, and then once in the memo.
"""

from typing import Any

from recordmill.dataset.catalogue import Catalogue
from recordmill.engine.books import Tally
from recordmill.engine.plan import Plan
from recordmill.jobs.build.dependencies import Checker, decode, encode


def shared_changed(catalogue: Catalogue | None, checker: Checker) -> bool:
    shared = catalogue.header.memo.get("shared") if catalogue else None
    return shared is None or checker.any_changed(shared)


def own_files_changed(catalogue: Catalogue | None, checker: Checker) -> bool:
    if not catalogue or not catalogue.header.memo.get("has_own_files"):
        return False
    texts = (row.facts.get("files") for row in catalogue.rows() if row.facts)
    return any(checker.any_changed(text) for text in texts if text)


def is_stale(plan: Plan[Any], facts: dict[str, Any]) -> bool:
    converter = plan.context
    if "shared" not in facts:
        if converter.last_shared_changed:
            return True
    elif facts["shared"] is None or converter.checker.any_changed(facts["shared"]):
        return True
    return "files" in facts and converter.checker.any_changed(facts["files"])


def move_shared_to_memo(plan: Plan[Any], books: Tally) -> None:
    texts, has_own_files = set(books.findings), False
    for entry in books.entries.values():
        texts.add(entry.facts.pop("shared", plan.memo.get("shared")))
        has_own_files = has_own_files or "files" in entry.facts
    shared = encode(each for text in texts if text for each in decode(text))
    plan.memo = {"trials": plan.memo["trials"], "shared": shared, "has_own_files": has_own_files}
