"""JSON Lines: an object on each line."""

import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

from recordmill.batches import runs_of
from recordmill.errors import InputError
from recordmill.formats.columns.rows import Rows
from recordmill.formats.containers.lines import Lines, TextContainer, as_text

# As Python's objects, they take ten times that.
_BATCH_CHARACTERS = 2 << 20


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is there twice")
    return fields


parse_json = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


class JsonLines(TextContainer):
    def ranges(self) -> Iterator[Lines]:
        filled = filter(None, (as_text(line[:100]).strip() for line in self.lines()))
        for start in itertools.islice(filled, 1):
            if start == "{" or start.startswith("["):
                reason = "it is one JSON document, and not an object on each line."
                remedy = "Save it as JSON Lines, as with to_json(orient='records', lines=True)."
                raise InputError(self.path, reason, remedy)
        return self.cut(lambda _: True)

    def _row(self, number: int, line: str) -> dict[str, Any] | str:
        try:
            row = parse_json(line)
        except (ValueError, RecursionError) as error:
            if not line.endswith(("\n", "\r", "}")):
                raise self.damaged(f"it ends within line {number:,}") from error
            return f"line {number:,} is not JSON: {getattr(error, 'msg', error)}."
        if not isinstance(row, dict):
            return f"line {number:,} is not a JSON object."
        if not self.reading.columns:
            return row
        return {name: value for name, value in row.items() if self.wants(name)}

    def read(self, row_range: Lines) -> Iterator[Rows]:
        lines = enumerate(io.StringIO(self.text_of(row_range), newline=""), row_range.first_line)
        filled = (each for each in lines if not each[1].isspace())
        for some in runs_of(filled, lambda each: len(each[1]), _BATCH_CHARACTERS):
            yield self.rows_of(list(itertools.starmap(self._row, some)))
