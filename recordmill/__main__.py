"""The `recordmill` command."""

import sys

from recordmill.collector import lasting_imports
from recordmill.runners.launcher import start_launcher_early


def main() -> int:
    # First, so that the launcher does its imports on one core while this process does on another.
    if len(sys.argv) > 1:
        start_launcher_early(sys.argv[1], sys.argv[2:])
    with lasting_imports():
        from recordmill.cli import main as command
    return command.main()


if __name__ == "__main__":
    raise SystemExit(main())
