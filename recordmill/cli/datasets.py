"""`recordmill overlap` and `recordmill export`. Neither imports Beam or TensorFlow."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from recordmill.cli import display
from recordmill.cli.display import counted, printable
from recordmill.cli.flags import parse_tool
from recordmill.cores import usable_cores
from recordmill.schemas.reading import ExportConfig, OverlapConfig

_MOST_LINES = 200


def run_overlap(words: Sequence[str]) -> int:
    """Find what two datasets, or the splits of one, have in common."""
    config, as_json = parse_tool(OverlapConfig, "overlap", words)
    from recordmill.reading.overlap import Match, find_overlap
    from recordmill.reading.paths import find_records
    from recordmill.report.overlap import headline, notes, write_overlap_page
    from recordmill.report.writing import check_page_path

    if config.output:
        inputs = {each.path for each in find_records(config.paths).files}
        check_page_path(config.output, inputs, overwrite=config.overwrite)
    found = find_overlap(config, usable_cores())
    if config.output:
        write_overlap_page(found, config)

    def plain(match: Match) -> dict[str, Any]:
        copy, original = (found.record(place)._asdict() for place in match[1:])
        return {"kind": match.kind, "copy": copy, "original": original}

    if as_json:
        result = {
            "status": "overlap" if found.is_found else "apart",
            "sides": [
                {"name": e.name, "records": e.firsts[-1], "pictures": e.pictures, "blank": e.blank}
                for e in found.sides
            ],
            "copies": list(map(plain, found.copies)),
            "lookalikes": list(map(plain, found.lookalikes)),
            "shared_keys": found.shared_keys,
            "output": config.output,
        }
        print(json.dumps(result))
        return int(found.is_found)
    lines = [
        f"{config.key} {key}: " + ", ".join(f"{count:,} in {side}" for side, count in own.items())
        for key, own in list(found.shared_keys.items())[:_MOST_LINES]
    ]
    for match in found.copies[:_MOST_LINES]:
        lines.append("{}: {} = {}".format(match.kind, *map(found.record, match[1:])))
    more = len(found.shared_keys) + len(found.copies) - len(lines)
    if more:
        lines.append(f"... and {more:,} more; --json gives all.")
    lines = [each.replace(os.path.join(os.getcwd(), ""), "") for each in lines]
    lines += [*(f"Note: {note}" for note in notes(found)), f"overlap: {headline(found, config)}"]
    print(printable("\n".join(lines + ([f"Page: {config.output}"] if config.output else []))))
    return int(found.is_found)


def run_export(words: Sequence[str]) -> int:
    """Make a dataset open in TensorFlow Datasets, or describe it in Croissant."""
    config, as_json = parse_tool(ExportConfig, "export", words)
    from recordmill.reading.export import export

    done = export(config)
    if as_json:
        print(json.dumps({"status": "done"} | dataclasses.asdict(done)))
        return 0
    display.print_table([{"split": name, "records": count} for name, count in done.splits.items()])
    files = f": {counted(done.linked, 'file')} linked, {done.written:,} written"
    lines = ["", *(f"Note: {note}" for note in done.notes)]
    lines += [f"export: done{files * (config.to == 'tfds')}.", f"Output: {done.output}"]
    print(printable("\n".join(lines)))
    return 0
