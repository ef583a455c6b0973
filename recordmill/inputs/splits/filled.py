"""Refusing a dataset that was to have several splits, and would have one."""

from collections.abc import Collection, Iterable, Sequence

from recordmill.errors import RecordmillError, Reject
from recordmill.inputs.input import Input
from recordmill.inputs.log import InputLog
from recordmill.schemas.config import JobConfig
from recordmill.schemas.splits import SplitConfig


def lacks_splits(filled: Collection[str]) -> bool:
    """One fold is no cross-validation, even beside a test set."""
    folds = [split for split in filled if split.startswith("fold")]
    return len(filled) == 1 or len(folds) == 1


def require_splits(
    filled: Collection[str], why: str, remedy: str, rejects: Sequence[Reject] = ()
) -> None:
    """For a run that asks for splits. `filled` are those that would have records.

    `why` is a clause, and `remedy` an imperative, both without a full stop.
    """
    if lacks_splits(filled):
        raise RecordmillError(
            f"Splits were asked for, but only {' and '.join(sorted(filled))} can be filled: {why}. "
            f"{remedy}, or ask for one split with --train_size 1 --validation_size 0 alone.",
            sorted(rejects),
            code="one_split",
        )


def require_splits_after_rejects(
    inputs: Iterable[Input],
    config: JobConfig,
    log: InputLog,
    foreseen: Sequence[Reject] = (),
    without_records: Collection[str] = (),
) -> None:
    """Counts the inputs that are not known to give nothing. `foreseen` are a plan's rejects."""
    if not (isinstance(config, SplitConfig) and config.is_split):
        return
    if not (log.rejects or foreseen or without_records):
        # The splitting itself has checked these very inputs.
        return
    giving_nothing = {*log.rejected, *without_records}
    failing_paths = {reject.path for reject in foreseen}
    filled = {
        each.split
        for each in inputs
        if each.name not in giving_nothing and each.path not in failing_paths
    }
    rejects = [*log.rejects, *foreseen]
    if rejects:
        why = "the other inputs are rejected or give no record"
        require_splits(filled, why, "Mend the rejects, add inputs", rejects)
    else:
        require_splits(filled, "the other inputs give no record", "Add inputs that do")
