"""What would go wrong in a copy, by what the inputs' manifests and label files say."""

from collections.abc import Iterator

from recordmill import storage
from recordmill.errors import RecordmillError
from recordmill.reading.contents import Contents
from recordmill.reading.splits import is_held_out
from recordmill.schemas.repack import RepackConfig

_SAMPLING_FLAGS = ("foreground_share", "balance_classes", "min_foreground")
# A label file of this size is only NumPy's header.
_EMPTY_NPY_BYTES = 128
_TFDS_LABELS = ".labels.txt"
_ANYWAY = "To do it anyway, pass --no-check_manifest."


def sampled_by(contents: Contents) -> str:
    """Returns the flag by which some of these records were picked for their labels, if any."""
    for dataset in contents.datasets():
        flags = [flag for flag in _SAMPLING_FLAGS if dataset.settings.get(flag)]
        flag = flags[0] if flags else dataset.memo.get("sampled_by", "")
        if flag and not all(map(is_held_out, dataset.splits)):
            return str(flag)
    return ""


def _label_files(contents: Contents) -> Iterator[tuple[str, str]]:
    """Yields the name and path of each TFDS class table beside files that no manifest covers."""
    folders = {storage.split(file.path)[0] for file in contents.files if not file.owner}
    for folder in sorted(folders):
        for file in storage.list_files(folder):
            if file.path.endswith(_TFDS_LABELS):
                yield storage.split(file.path)[1], file.path


def refuse_other_tfds_labels(contents: Contents) -> None:
    first: dict[str, tuple[list[bytes], str]] = {}
    for name, path in _label_files(contents):
        names = storage.read_bytes(path).splitlines()
        longest, other = first.setdefault(name, (names, path))
        if any(one != two for one, two in zip(names, longest, strict=False)):
            raise RecordmillError(
                f"{other} and {path} number their classes differently, so a number would mean "
                "two things. Build both with the same classes. " + _ANYWAY
            )
        if len(names) > len(longest):
            first[name] = names, path


def refuse_a_bent_test_set(contents: Contents, config: RepackConfig) -> None:
    if config.splits and (flag := sampled_by(contents)):
        raise RecordmillError(
            f"{contents.name}: --{flag} picked these records by their labels, so a test set drawn "
            "from them would not be like the data. Give --train_size to the job that made them. "
            + _ANYWAY
        )


def refuse_to_part_from_labels(contents: Contents, config: RepackConfig) -> None:
    """A pyramid's labels are rows of another file, which match its records by their order."""
    if not (config.shuffle or config.chooses):
        return
    folders = {storage.split(file.path)[0] for file in contents.files}
    for dataset in contents.datasets():
        for output in dataset.outputs:
            for path, file in output.files.items():
                is_beside = storage.split(path)[0] in folders
                if file.format == "npy" and file.bytes > _EMPTY_NPY_BYTES and is_beside:
                    raise RecordmillError(
                        f"{path} has the labels of these records by their order, which would "
                        "change. 'recordmill export --to tfds' puts each label into its record; "
                        "repack that. " + _ANYWAY
                    )
