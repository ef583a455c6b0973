"""For a demo that starts from the output of another job's."""

from collections.abc import Iterable

from recordmill.engine.job import load_job


def demo_commands(job: str, folder: str) -> Iterable[list[str]]:
    """Writes that job's inputs into the folder, and returns its commands."""
    demo = load_job(job).demo
    return demo(folder) if demo else ()
