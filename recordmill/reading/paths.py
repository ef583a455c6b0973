"""From what a user names (files, folders, globs, NAME@N) to TFRecord files."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from recordmill import storage
from recordmill.dataset.outputs import read_output
from recordmill.errors import Reject, some_of
from recordmill.formats.files import is_folder
from recordmill.formats.tfrecord.streams import SNIFF_BYTES, starts_with_a_record
from recordmill.inputs.listing import glob_files, link_notes, matches_glob, split_glob
from recordmill.schemas.config import MAX_SHARDS, SHARD_COUNT
from recordmill.storage import FileInfo

_NOT_DATA = re.compile(
    r"(\.(index|index\.np[yz]|tfindex|idx|unfinished|array_record-\d+-of-\d+)"
    r"|^manifest\.json|-index\.parquet)$",
    re.I,
)
_SHARD_NAME = re.compile(r"(.*-)(\d{5})-of-(\d{5})(.*)")
_DATA_NAME = re.compile(
    r"(\.(tfrecords?|tfrec|tfr|records?)|-\d+-of-\d+|^[^.]+(?=\.gz$))(\.gz)?$", re.I
)


@dataclass
class Found:
    files: list[FileInfo] = field(default_factory=list)
    missing: list[Reject] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """Files in a named folder that are not TFRecords by their name or by their first bytes."""
    notes: list[str] = field(default_factory=list)
    named: set[str] = field(default_factory=set)
    """The files that were asked for one by one, or by NAME@N."""
    folders: list[str] = field(default_factory=list)
    globs: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each one's folder, and its parts below that."""
    is_a_list: bool = False

    def sweeps(self, path: str) -> bool:
        """Tells whether a folder or a glob would take in a file there."""
        return any(path.startswith(storage.join(folder, "")) for folder in self.folders) or any(
            path.startswith(start := storage.join(root, ""))
            and matches_glob(path[len(start) :].split("/"), parts)
            for root, parts in self.globs
        )

    def warnings(self) -> list[str]:
        names = [storage.split(path)[1] for path in self.passed_over]
        note = f"Passed over, since they are not TFRecords: {some_of(names)}."
        return self.notes + ([note] if names else [])

    def covers(self, path: str) -> bool:
        return path in self.named or self.sweeps(path)


def shard_problems(paths: Iterable[str], found: Found) -> Iterator[Reject]:
    """Finds missing shards, and those of two runs, by their names alone."""
    series: dict[tuple[str, str], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for name in filter(None, map(_SHARD_NAME.fullmatch, paths)):
        series[name[1], name[4]][int(name[3])].add(int(name[2]))
    for (stem, suffix), generations in series.items():
        if len(generations) > 1:
            counts = " and of ".join(f"{count:,}" for count in sorted(generations))
            reason = f"there are shards of {counts}, so a glob reads two runs' records together."
            yield Reject(f"{stem}*{suffix}", reason, "Move the older ones away.")
        for count, present in generations.items():
            # Some tools count from 1.
            first = int(count in present)
            names = (
                f"{stem}{number:05d}-of-{count:05d}{suffix}"
                for number in range(first, first + count)
                if number not in present
            )
            missing = list(filter(found.sweeps, names))
            if missing:
                more = f" In all, {len(missing):,} of {count:,} are." if len(missing) > 1 else ""
                yield Reject(missing[0], f"this shard is missing.{more}", "Restore it.")


def is_side_file(path: str) -> bool:
    return bool(_NOT_DATA.search(storage.split(path)[1]))


def _without_indexes(files: Iterable[FileInfo]) -> list[FileInfo]:
    return sorted(file for file in files if not is_side_file(file.path))


def _may_hold_records(file: FileInfo) -> bool:
    try:
        return starts_with_a_record(storage.read_bytes(file.path, 0, SNIFF_BYTES))
    except OSError:
        # Reading it will name the trouble.
        return True


def _without_numbers(path: str) -> tuple[str, str]:
    folder, name = storage.split(path)
    return folder, re.sub(r"\d+", "0", name)


def _add_folder(folder: str, found: Found) -> bool:
    tree = storage.walk(folder)
    visible = _without_indexes(tree.files.values())
    found.notes += link_notes(tree)
    data = {
        file.path
        for file in visible
        if _DATA_NAME.search(storage.split(file.path)[1]) or (file.size and _may_hold_records(file))
    }
    # Beside part-0, part-1 is data too, although its start be damaged.
    series = set(map(_without_numbers, data))
    for file in visible:
        if _without_numbers(file.path) in series:
            found.files.append(file)
        else:
            found.passed_over.append(file.path)
    return bool(data)


def _numbered_shards(path: str) -> list[str]:
    """Returns the names that NAME@N stands for, and none for any other path."""
    at = SHARD_COUNT.search(path)
    count = int(at[1]) if at else 0
    if not at or count > MAX_SHARDS:
        return []
    stem, suffix = path[: at.start()], path[at.end() :]
    return [f"{stem}-{number:05d}-of-{count:05d}{suffix}" for number in range(count)]


def select(path: str, names: Collection[str]) -> list[str]:
    """Returns what `path` would find if `names` were the files there are. NAME@N gives all N."""
    if path in names:
        return [path]
    folder = storage.join(path, "")
    chosen = sorted(name for name in names if name.startswith(folder)) or _numbered_shards(path)
    if chosen or not glob.has_magic(path):
        return chosen
    return sorted(filter(Found(globs=[split_glob(path)]).sweeps, names))


def find_records(paths: Sequence[str]) -> Found:
    """Keeps the order of `paths`, and sorts within a folder or a glob."""
    found = Found(is_a_list=len(paths) > 1)
    for path in paths:
        file = storage.stat(path)
        if file:
            # The shell has expanded a glob before we see it, indexes and all.
            found.files += _without_indexes([file]) if len(paths) > 1 else [file]
            found.named.add(path)
        elif _add_folder(path, found):
            found.folders.append(path)
        elif is_folder(path) and (store := read_output(*storage.split(path)).paths):
            # An output that is a folder of other files than records, such as Zarr.
            found.files += filter(None, map(storage.stat, sorted(store)))
            found.named |= store
        elif shards := _numbered_shards(path):
            for shard in shards:
                found.named.add(shard)
                file = storage.stat(shard)
                if file:
                    found.files.append(file)
                else:
                    found.missing.append(Reject(shard, "this shard is missing.", "Restore it."))
        elif matched := _without_indexes(glob_files(path)) if glob.has_magic(path) else []:
            found.files += matched
            found.globs.append(split_glob(path))
        else:
            found.missing.append(Reject(path, "no TFRecord file is there.", "Check the path."))
    return found
