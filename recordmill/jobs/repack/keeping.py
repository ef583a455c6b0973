"""The splits that the inputs have, and the files that keep them apart."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recordmill import storage
from recordmill.dataset.catalogue import CONVERTED, input_rows, vouched_catalogue
from recordmill.dataset.layout import Destination, named_destination
from recordmill.errors import RecordmillError
from recordmill.reading.conflicts import refuse_first
from recordmill.reading.contents import Contents
from recordmill.reading.splits import (
    is_a_split_word,
    short_spelling,
    split_in_name,
    split_order,
    splits_by_folder,
)
from recordmill.schemas.repack import RepackConfig


def _with_one_spelling(splits: Sequence[str]) -> list[str]:
    """Returns val for both, where one dataset has val and another has validation."""
    spellings = defaultdict(set)
    for split in splits:
        spellings[short_spelling(split)].add(split)
    short = {each: word for word, own in spellings.items() if len(own) > 1 for each in own}
    return [short.get(split, split) for split in splits]


def _refuse_split_folders(contents: Contents) -> None:
    """Such as fold0/train-* beside fold1/train-*, or a dataset each in train/ and test/."""
    first: dict[str, tuple[str, str]] = {}
    folders = splits_by_folder([file.path for file in contents.files])
    for file, by_folder in zip(contents.files, folders, strict=True):
        if not by_folder:
            continue
        earlier, path = first.setdefault(file.split, (by_folder, file.path))
        if short_spelling(earlier) != short_spelling(by_folder):
            raise RecordmillError(
                f"{path} and {file.path} are both in {file.split}, but their folders say "
                f"{earlier} and {by_folder}. Repack each folder on its own, or give --merge_splits."
            )


def _members(dataset: Contents) -> Iterator[tuple[str, str, str]]:
    """Yields what tells each input and group from others, with its name and its split."""
    splits = set(dataset.splits)
    for output in dataset.outputs:
        catalogue = None if dataset.is_a_copy else vouched_catalogue(output)
        for row in input_rows(output, catalogue) if catalogue else ():
            if row.status != CONVERTED or not row.split or row.split not in splits:
                continue
            if row.fingerprint:
                yield f"input {row.fingerprint}", row.name, row.split
            if row.group:
                yield f"group {row.group}", "the group " + row.group.replace("\0", ", "), row.split


def _leaks(datasets: Sequence[Contents]) -> Iterator[str]:
    first: dict[str, tuple[str, Contents]] = {}
    for dataset in datasets if len(datasets) > 1 else ():
        for identity, name, split in _members(dataset):
            earlier, other = first.setdefault(identity, (split, dataset))
            if earlier != split and other is not dataset:
                yield (
                    f"{name} is in {earlier} in {other.folder}, and in {split} in "
                    f"{dataset.folder}, so one would leak into the other. Build both with the "
                    "same splits, or draw new ones with --train_size"
                )


def kept_splits(contents: Contents, config: RepackConfig) -> list[str]:
    """Returns the split that each file's records will have, or an empty text for none."""
    if config.splits or config.merge_splits:
        return [""] * len(contents.files)
    _refuse_split_folders(contents)
    splits = _with_one_spelling([file.split for file in contents.files])
    if len(set(splits)) > 1 and len(datasets := contents.datasets()) > 1:
        refuse_first(contents, _leaks(datasets))
    stem = storage.split(config.output_stem_and_suffix[0])[1]
    if len(set(splits)) == 1 and any(splits) and split_in_name(stem):
        # The user has renamed it, as when one fold is to serve for validation.
        return [split_in_name(stem)] * len(splits)
    if any(splits) and is_a_split_word(stem):
        return [split or stem for split in splits]
    return splits


def series_order(splits: Sequence[str]) -> list[str]:
    """The test set comes last, since the last split keeps a record that several have."""
    return sorted(set(splits), key=lambda each: (split_order(split_in_name(each) or "train"), each))


def destination_for(config: RepackConfig, kept: Sequence[str]) -> Destination:
    """`kept` are the splits in their order. A single one needs no name of its own."""
    whole = named_destination(config, config.is_gzip, config.splits)
    if len(kept) < 2:
        return whole
    stem = whole.series[0].stem
    after_stem = storage.split(config.output)[1].removeprefix(stem)

    def of_split(split: str) -> Destination:
        if not split:
            name = stem
        elif is_a_split_word(stem):
            # With train@8, a trainer's train-* must match the training set alone.
            name = split
        else:
            name = f"{split}-{stem}"
        own = config.model_copy(update={"output": whole.path(name + after_stem)})
        return named_destination(own, config.is_gzip)

    parts = list(map(of_split, kept))
    count = str(config.shard_count)
    shown = f"@{count}" if count.isdigit() else "-*-of-*"
    return replace(
        whole,
        series=tuple(part.series[0] for part in parts),
        globs=tuple(each for part in parts for each in part.globs),
        pattern=", ".join(part.pattern.replace("@{count}", shown) for part in parts),
    )
