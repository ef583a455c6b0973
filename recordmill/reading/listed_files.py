"""Holding the files that a user names against what their manifests list."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from recordmill import storage
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.outputs import Output, outputs_around
from recordmill.errors import RecordmillError, Reject, as_text
from recordmill.formats.files import map_inputs
from recordmill.inputs.listing import name_reject
from recordmill.reading.paths import Found, find_records, is_side_file
from recordmill.schemas.manifest import OutputFile
from recordmill.schemas.reading import HeedsManifests

REBUILD = "Restore it, or run the job again."
UNCHECKED = "pass check_manifest=False or --no-check_manifest"
_FOREIGN = "it is not in the manifest, but a trainer would read it with the dataset."
_HALF_LINKED = "a run stopped while it was publishing, so old and new files may be mixed."
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d+|\.tfrecord(\.gz)?$)")


def foreign(path: str) -> Reject:
    return Reject(path, _FOREIGN, "Move it away.")


def outputs_by(
    found: Found, more_folders: Iterable[str] = (), *, with_indexes: bool = False
) -> list[Output]:
    """Returns the current version of each output that may own one of the named files."""

    def is_wanted(path: str) -> bool:
        return (with_indexes or not is_side_file(path)) and found.covers(path)

    paths = {file.path for file in found.files} | found.named
    folders = {storage.split(path)[0] for path in paths}
    return outputs_around([*folders, *found.folders, *more_folders], is_wanted)


@dataclass
class ListedFiles:
    outputs: list[Output] = field(default_factory=list)
    """Those that the named paths touch."""
    files: dict[str, OutputFile] = field(default_factory=dict)
    """What should be among the named paths, whether or not it is."""
    owners: dict[str, Output] = field(default_factory=dict)
    """Of every file near the named paths."""
    faults: list[Reject] = field(default_factory=list)
    """All that shows without opening a file."""

    @classmethod
    def about(
        cls, found: Found, more_folders: Iterable[str] = (), *, with_indexes: bool = False
    ) -> "ListedFiles":
        return cls.of(found, outputs_by(found, more_folders, with_indexes=with_indexes))

    @classmethod
    def of(cls, found: Found, near: Sequence[Output]) -> "ListedFiles":
        present = {file.path for file in found.files}
        listed_files = cls(owners={path: output for output in near for path in output.paths})
        strays = sorted(present - listed_files.owners.keys())
        # A list of shards has most likely come from a glob, which hides a missing one.
        series = {_SHARD_NUMBER.sub("", path) for path in found.named if found.is_a_list}
        for output in near:
            wanted = {
                path
                for path in output.paths
                if found.covers(path) or _SHARD_NUMBER.sub("", path) in series
            }
            claimed = [path for path in strays if output.claims(path)]
            if output.is_unreadable:
                folder = output.destination.path("")
                is_touched = found.sweeps(folder) or any(path.startswith(folder) for path in strays)
            else:
                is_touched = bool(wanted or claimed)
            if is_touched:
                listed_files.outputs.append(output)
                listed_files.faults += filter(None, [output.fault])
            if not output.fault:
                listed_files.files |= {
                    path: output.files[path] for path in wanted & output.files.keys()
                }
                listed_files.faults += [
                    foreign(path) for path in claimed if found.is_a_list or found.sweeps(path)
                ]
        return listed_files

    def of_records(self) -> set[str]:
        return {path for path, file in self.files.items() if file.format.startswith("tfrecord")}

    def half_linked(self) -> list[Reject]:
        """Returns a fault for each dataset whose documented names are of two versions."""
        return [
            Reject(each.destination.path(each.destination.name), _HALF_LINKED, "Run the job again.")
            for each in self.outputs
            if not each.is_linked and not each.fault
        ]

    def broken(self, paths: Iterable[str] | None = None) -> list[Reject]:
        """Returns all that is in the way of a program that reads by the documented names."""
        return [*self.faults, *self.half_linked(), *self.broken_names(paths)]

    def broken_names(self, paths: Iterable[str] | None = None) -> list[Reject]:
        """Returns each of these names that should hold its file, but is missing, cut or another.

        By default it looks at the files of records.
        """
        named = self.of_records() if paths is None else self.files.keys() & paths
        wanted = sorted(path for path in named if self.owners[path].is_linked)

        def check(path: str) -> Reject | None:
            file = storage.stat(path)
            reason = mismatch(path, file and file.size, self.files[path])
            return Reject(path, reason, REBUILD) if reason else None

        is_remote = any(map(storage.is_url, wanted[:1]))
        return list(filter(None, map_inputs(check, wanted, is_remote=is_remote)))


def refuse_broken(problems: Sequence[Reject], way_out: str = "pass check_manifest=False") -> None:
    if problems:
        more = f" In all there are {len(problems):,} such faults." if len(problems) > 1 else ""
        raise RecordmillError(
            f"{problems[0]}{more} To read what is there anyway, {way_out}.", problems
        )


def heed_manifest(path: str, way_out: str = "pass check_manifest=False") -> None:
    """For a reader of one file."""
    found = Found(list(filter(None, [storage.stat(path)])), named={path})
    refuse_broken(ListedFiles.about(found).broken([path]), way_out)


def find_usable(
    paths: Sequence[str], config: HeedsManifests, verb: str
) -> tuple[Found, list[Reject]]:
    """For a job: what is missing, or not as its manifest says, is a reject and is left out."""
    found = find_records(paths)
    rejects = {
        each.path: each for each in (*found.missing, *filter(None, map(name_reject, found.files)))
    }
    listed_files = ListedFiles.about(found) if config.check_manifest else ListedFiles()
    for problem in listed_files.broken():
        remedy = f"{problem.remedy} --no-check_manifest {verb} what is there."
        rejects.setdefault(problem.path, Reject(problem.path, problem.reason, remedy))
    found.files = [file for file in found.files if as_text(file.path) not in rejects]
    return found, sorted(rejects.values())
