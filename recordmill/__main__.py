"""The `recordmill` command."""

from recordmill.collector import lasting_imports


def main() -> int:
    with lasting_imports():
        from recordmill.cli import main as command
    return command.main()


if __name__ == "__main__":
    raise SystemExit(main())
