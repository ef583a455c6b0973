"""Records from a user's program to a version of a dataset, by way of `build --rows`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from recordmill import execution, storage
from recordmill.dataset.locking import locked
from recordmill.engine.progress import ProgressCallback
from recordmill.engine.split_outputs import split_destination
from recordmill.errors import RecordmillError
from recordmill.jobs.build.rows.streams import Spool, batches_of, stream_config, streams_in
from recordmill.schemas.config import PathLike
from recordmill.schemas.summary import Summary

_SUFFIX = ".records"


def write(
    records: Any,
    output_dir: PathLike,
    *,
    beam_args: Sequence[str] = (),
    progress: ProgressCallback | None = None,
    client: Any = None,
    **flags: Any,
) -> Summary:
    """Commits the records as a version of the dataset in `output_dir`.

        recordmill.write(records, "out", group_column="patient", train_size=0.8)

    `records` is any iterable of dicts; a table of pandas, Polars, Arrow or Hugging Face; or a dict
    of such for the splits train, val and test. `flags` are those of `recordmill build`, and the
    other keywords are as for `run`. The records wait in files beside the output, so a few MB of
    them are held at a time. What the iterable raises passes, and the last version stays current.
    """
    config = stream_config(output_dir, _SUFFIX, flags)
    (folder,), destination = config.inputs, split_destination(config.output_dir, config, ())
    with locked(replace(destination, name=destination.name + _SUFFIX)):
        # A killed run may have left its own.
        storage.remove_tree(folder)
        try:
            for name, stream in streams_in(records).items():
                spool = Spool(storage.join(folder, name))
                spool.add(batches_of(stream))
                spool.flush()
                if not spool.paths:
                    raise RecordmillError(
                        f"There are no {name}. Nothing was written.", code="bad_input"
                    )
            return execution.run(config, beam_args, progress=progress, client=client)
        finally:
            storage.remove_tree(folder)
