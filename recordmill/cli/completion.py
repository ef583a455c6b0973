"""Completing a command line for the shell."""

import os
from collections.abc import Sequence

import argcomplete

from recordmill.cli.flags import Parser, job_parser, tool_parser
from recordmill.engine.job import load_job
from recordmill.registry import job_names
from recordmill.schemas.tools import TOOL_CONFIGS


def _parser_of(command: str) -> Parser:
    if command in job_names():
        return job_parser(load_job(command).config, command)
    return tool_parser(TOOL_CONFIGS[command], command) if command in TOOL_CONFIGS else Parser()


def complete(commands: Sequence[str]) -> None:
    """Ends the process."""
    parser, typed = Parser(prog="recordmill"), os.environ["COMP_LINE"].split()[1:2]
    subparsers = parser.add_subparsers()
    for command in commands:
        # Loading every job would take a second at each press of the key.
        parents = [_parser_of(command)] if command in typed else []
        subparsers.add_parser(command, parents=parents, add_help=False)
    argcomplete.autocomplete(parser, always_complete_options=False)
