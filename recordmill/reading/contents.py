"""A dataset as one stream of like records: its files, its splits, and what each record holds."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.dataset.catalogue import vouched_catalogue
from recordmill.dataset.outputs import Output, owners_of
from recordmill.engine.job import Job, load_job
from recordmill.errors import InputError, RecordmillError, some_of
from recordmill.formats.files import map_inputs
from recordmill.formats.images import image_form
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.formats.tfrecord.streams import is_gzip_file
from recordmill.reading.access import access_file
from recordmill.reading.described import described_features
from recordmill.reading.inference import inferred_members
from recordmill.reading.listed_files import UNCHECKED, refuse_broken
from recordmill.reading.opening import Opened, open_files
from recordmill.reading.paths import shard_problems
from recordmill.reading.splits import ALL, of_splits, split_order, splits_of
from recordmill.reading.stored import StoredFile
from recordmill.registry import job_names
from recordmill.schemas.description import (
    CLASS_ID_SUFFIX,
    Feature,
    ImageForms,
    Member,
    Members,
    members_of,
    merged_forms,
    merged_names,
)
from recordmill.schemas.features import parse_message
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.reading import HeedsManifests, ReadLimits
from recordmill.storage import FileInfo


def payloads_of(path: str, limits: ReadLimits, source: str = "") -> Iterator[bytes]:
    """`source` is where the bytes are, if not at `path`, by which errors name the file."""
    with storage.open_file(source or path) as file:
        for _, frames in Scanner(path, file, limits):
            yield from frames.payloads()


def job_of(outputs: Iterable[Output]) -> Job | None:
    """Returns the job whose records all these outputs hold, if there is one."""
    names = {each.manifest.records_by if each.manifest else "" for each in outputs}
    return load_job(*names) if len(names) == 1 and names <= set(job_names()) else None


class RecordFile(NamedTuple):
    stored: StoredFile
    split: str
    owner: Output | None

    @property
    def path(self) -> str:
        """Its documented name."""
        return self.stored.named.path

    @property
    def size(self) -> int:
        return self.stored.named.size

    @property
    def is_of_one_input(self) -> bool:
        """As a slide's file of tiles is."""
        listed_file = self.owner.files.get(self.path) if self.owner else None
        return bool(listed_file and listed_file.input)

    def payloads(self, limits: ReadLimits) -> Iterator[bytes]:
        return payloads_of(self.path, limits, self.stored.source)


class Count(NamedTuple):
    records: int
    is_gzip: bool


@dataclass
class Contents:
    """Its files are opened only for what no manifest tells."""

    name: str
    """As the user gave it."""
    files: list[RecordFile]
    config: HeedsManifests

    @classmethod
    def of(
        cls,
        paths: Sequence[str],
        config: HeedsManifests,
        splits: Sequence[str] | None = None,
        version: int | None = None,
    ) -> "Contents":
        """It stays with the version that is current now, or with the one asked for."""
        opened = open_files(paths, check_manifest=config.check_manifest, version=version)
        contents = cls.of_opened(some_of(paths), opened, splits, config)
        return contents.only({each.path: each for each in contents.files}.values()).main()

    @classmethod
    def of_opened(
        cls, name: str, opened: Opened, splits: Sequence[str] | None, config: HeedsManifests
    ) -> "Contents":
        files, owners = opened.found.files, opened.listed_files.owners
        if splits is None:
            contents = cls.of_stored(name, opened.stored(files), owners, config)
        else:
            chosen = of_splits(files, splits, owners)
            pairs = zip(opened.stored(list(chosen)), chosen.values(), strict=True)
            own = [RecordFile(each, split, owners.get(each.named.path)) for each, split in pairs]
            contents = cls(name, own, config)
        if config.check_manifest:
            unlisted = (each.path for each in contents.files if not each.owner)
            refuse_broken(list(shard_problems(unlisted, opened.found)), UNCHECKED)
        return contents

    @classmethod
    def of_files(cls, name: str, found: Sequence[FileInfo], config: HeedsManifests) -> "Contents":
        """For a job, which reads its inputs by their names."""
        owners = owners_of(each.path for each in found)
        return cls.of_stored(name, list(map(StoredFile.plain, found)), owners, config)

    @classmethod
    def of_stored(
        cls,
        name: str,
        stored: Sequence[StoredFile],
        owners: Mapping[str, Output],
        config: HeedsManifests,
    ) -> "Contents":
        paths = [each.named.path for each in stored]
        files = [
            RecordFile(each, split, owners.get(each.named.path))
            for each, split in zip(stored, splits_of(paths, owners), strict=True)
        ]
        return cls(name, files, config)

    def main(self) -> "Contents":
        """Leaves out what a job stores beside its main records, such as smaller copies."""
        main = set[str]()
        for each in self.datasets():
            paths = [file.path for file in each.files]
            main.update(each.job.main_files(paths) if each.job and each.job.main_files else paths)
        return self.only(each for each in self.files if each.path in main)

    def only(self, files: Iterable[RecordFile]) -> "Contents":
        return replace(self, files=list(files))

    def datasets(self) -> list["Contents"]:
        by_dataset = defaultdict(list)
        for file in self.files:
            place = file.owner and file.owner.manifest and file.owner.destination
            by_dataset[place and place.manifest_path].append(file)
        return [self.only(own) for own in by_dataset.values()]

    @property
    def folder(self) -> str:
        """Where its first file lies, to tell it from other datasets."""
        return storage.split(self.files[0].path)[0]

    @property
    def is_described(self) -> bool:
        return bool(described_features(self.outputs) or (self.job and self.job.decode))

    @property
    def is_a_copy(self) -> bool:
        """Whether `repack` wrote all of it."""
        return {each.manifest.job for each in self.outputs if each.manifest} == {"repack"}

    @functools.cached_property
    def memo(self) -> dict[str, Any]:
        """For one repacked dataset: what it remembers of the datasets that it was made from."""
        try:
            catalogue = vouched_catalogue(self.outputs[0]) if self.is_a_copy else None
        except InputError:
            if self.config.check_manifest:
                raise
            return {}
        return catalogue.header.memo if catalogue else {}

    @property
    def mask_mapping(self) -> dict[str, Any] | None:
        """For one dataset: the settings that gave its masks their class ids, if they are known."""
        if "class_ids" not in self.settings:
            return self.memo.get("mask_mapping")
        return {name: self.settings.get(name) for name in ("class_ids", "ignore_label")}

    @property
    def splits(self) -> list[str]:
        return sorted({each.split for each in self.files}, key=split_order)

    def require_one_split(self) -> None:
        """For training on it, when the user has named no split."""
        if len(self.splits) > 1:
            names = some_of([each or "files in none" for each in self.splits], 12)
            raise RecordmillError(
                f"{self.name} has several splits: {names}. Name one, or its files, or '{ALL}'."
            )

    @functools.cached_property
    def outputs(self) -> list[Output]:
        """Empty unless every file has one."""
        owners = {id(each.owner): each.owner for each in self.files}.values()
        known = [each for each in owners if each and each.manifest]
        return known if len(known) == len(owners) else []

    @functools.cached_property
    def job(self) -> Job | None:
        return job_of(self.outputs)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Those on which all its outputs agree."""
        first, *others = [each.manifest.config for each in self.outputs if each.manifest] or [{}]
        return {
            key: value
            for key, value in first.items()
            if all(other.get(key) == value for other in others)
        }

    @functools.cached_property
    def classes(self) -> list[str]:
        """What each class number stands for, if all its outputs agree."""
        documents = (each.manifest for each in self.outputs)
        return merged_names({tuple(e.class_names) for e in documents if isinstance(e, Manifest)})

    @functools.cached_property
    def value_names(self) -> dict[str, list[str]]:
        """By a feature's stored key, what its values stand for, from 0."""
        tables = [each._own_value_names() for each in self.datasets()]
        merged = {key: merged_names([each.get(key, ()) for each in tables]) for key in tables[0]}
        return {key: names for key, names in merged.items() if names}

    def _own_value_names(self) -> dict[str, list[str]]:
        stored = [getattr(each.manifest, "value_names", {}) for each in self.outputs] or [{}]
        names = {key: merged_names([each.get(key, ()) for each in stored]) for key in stored[0]}
        names = {key: own for key, own in names.items() if own}
        names |= self.job.value_names(self.settings) if self.job else {}
        stratified = (self.settings.get("stratify_column") or "").casefold()
        kept = (
            each for each in self.settings.get("keep_columns", ()) if each.casefold() == stratified
        )
        keys = [each + CLASS_ID_SUFFIX for each in kept]
        return names | {key: self.classes for key in keys if self.classes}

    @functools.cached_property
    def _columns_by_file(self) -> set[str]:
        """Those for which each file has one value."""
        if not all(file.is_of_one_input for file in self.files):
            return set()
        kept = self.settings.get("keep_columns", ())
        return {name + ending for name in kept for ending in ("", CLASS_ID_SUFFIX)}

    @functools.cached_property
    def counts(self) -> list[Count]:
        def count(file: RecordFile) -> Count:
            if self.config.check_manifest and file.owner:
                listed_file = file.owner.files[file.path]
                return Count(listed_file.records, listed_file.format.endswith("gzip"))
            stored = file.stored
            if not stored.is_in_a_store:
                stored = stored._replace(named=storage.stat(file.path) or stored.named)
            return Count(len(access_file(stored, self.config)), is_gzip_file(stored.source))

        return map_inputs(count, self.files, is_remote=storage.is_url(self.files[0].path))

    def payloads(self) -> Iterator[bytes]:
        return (each for file in self.files for each in file.payloads(self.config))

    @functools.cached_property
    def first(self) -> bytes:
        payload = next(self.payloads(), None)
        if payload is None:
            raise RecordmillError(f"{self.name} holds no record. Check the path.")
        return payload

    @functools.cached_property
    def declared(self) -> Members | None:
        """What the manifest or the job says of its records, without the forms of their images."""
        features = described_features(self.outputs)
        if features:
            return members_of(features)
        if not (self.job and self.job.members and self.job.decode):
            return None
        members = self.job.members(self.first)
        # Such as the columns of a samples table.
        return members | {
            name: Member(
                name,
                Feature.of("text" if isinstance(value, str) else "int64", ()),
                is_per_file=name in self._columns_by_file,
            )
            for name, value in self.job.decode(self.first).items()
            if name not in members
        }

    @property
    def stated_images(self) -> ImageForms:
        """The forms that every manifest gives."""
        stated = [getattr(each.manifest, "images", {}) for each in self.outputs]
        return {
            name: form
            for name, form in merged_forms(stated).items()
            if all(name in each for each in stated)
        }

    def _read_images(self, keys: Sequence[str]) -> ImageForms:
        def forms(file: RecordFile) -> Iterator[ImageForms]:
            payloads = file.payloads(self.config)
            # A file of one input, such as a slide, has images of one form.
            is_alike = file.is_of_one_input
            for number, payload in enumerate(itertools.islice(payloads, 1 if is_alike else None)):
                features = parse_message(payload)[0]
                try:
                    for key in keys:
                        yield from ({key: image_form(e)} for e in features[key].bytes_list.value)
                except InputError as error:
                    reason = f"an image in record {number:,}: {error.reject.reason}"
                    raise InputError(file.path, reason, error.reject.remedy) from error

        is_remote = storage.is_url(self.files[0].path)
        each_files = map_inputs(lambda e: merged_forms(forms(e)), self.files, is_remote=is_remote)
        return merged_forms(each_files)

    @functools.cached_property
    def members(self) -> Members:
        declared = self.declared
        if not declared:
            return inferred_members(self.name, itertools.chain([self.first], self.payloads()))
        forms = self.stated_images
        images = [each.key for each in declared.values() if each.feature.dtype == "image"]
        unknown = [key for key in images if key not in forms]
        if unknown:
            forms |= self._read_images(unknown)
        are_copies = any(getattr(each.manifest, "records_of", "") for each in self.outputs)
        return {
            name: each._replace(
                image=forms.get(each.key), is_per_file=each.is_per_file and not are_copies
            )
            for name, each in declared.items()
        }
