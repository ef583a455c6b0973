"""`python -m tests.flag_reference` writes docs/flags.md from the commands' configs."""

import argparse
import re

from recordmill.cli.docstrings import description_of
from recordmill.cli.flags import job_parser, positional_fields, tool_parser
from recordmill.schemas.tools import TOOL_CONFIGS
from tests.helpers import JOBS, ROOT

PAGE = ROOT / "docs/flags.md"
INTRODUCTION = """\
# Flags

This page is generated from the commands' configs, by `python -m tests.flag_reference`. A job's
flags are also its keys in a [run config](running.md), and its config class's arguments.
"""


def _rows(config, parser):
    rows = [(name.upper(), description_of(config, name)) for name in positional_fields(config)]
    for action in parser._actions:
        if action.option_strings and action.dest != "help" and action.help != argparse.SUPPRESS:
            value = action.metavar if action.metavar not in (None, "BOOL") else ""
            rows.append((f"{action.option_strings[0]} {value}".strip(), action.help % ()))
    return rows


def _section(title, about, rows):
    def cell(text):
        return text.replace("|", r"\|")

    def escaped(text):
        return re.sub(r"[*\[]", r"\\\g<0>", cell(text))

    lines = (f"| `{cell(flag)}` | {escaped(text)} |" for flag, text in rows)
    return "\n".join(
        [f"## {title}", "", about, "", "| Flag | Meaning |", "| --- | --- |", *lines, ""]
    )


def flag_reference():
    rows = {job: _rows(config, job_parser(config, job)) for job, config in JOBS.items()}
    rows |= {
        tool: _rows(config, tool_parser(config, tool)) for tool, config in TOOL_CONFIGS.items()
    }
    splitting = [job for job in JOBS if "stratify_column" in JOBS[job].model_fields]
    shared = {
        "Every command": ("`--no-NAME` turns a switch off.", list(rows)),
        "Every job": ("Beam's flags pass through too, such as `--runner`.", list(JOBS)),
        "Splits": (f"For {', '.join(splitting)}. See [splits](splits.md).", splitting),
    }
    sections = []
    for title, (about, names) in shared.items():
        common = [row for row in rows[names[0]] if all(row in rows[name] for name in names)]
        rows |= {name: [row for row in rows[name] if row not in common] for name in names}
        sections.append(_section(title, about, common))
    for name, config in (JOBS | TOOL_CONFIGS).items():
        sections.append(_section(name, config.__doc__.partition("\n")[0], rows[name]))
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(flag_reference())
