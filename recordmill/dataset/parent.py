"""What the last run on an output left, for the next to start from."""

import contextlib
from collections.abc import Callable, Iterable

from recordmill.dataset.catalogue import CatalogueRow, vouched_catalogue
from recordmill.dataset.layout import Destination
from recordmill.dataset.outputs import read_output
from recordmill.dataset.place import Place
from recordmill.errors import InputError
from recordmill.schemas.manifest import Manifest

SplitsInRecords = Callable[[Destination, Manifest], dict[str, list[str]]]


class Parent:
    """What the last run on an output left."""

    def __init__(self, destination: Destination, in_records: SplitsInRecords | None = None) -> None:
        self.destination, self._in_records = destination, in_records
        self.output = read_output(destination.folder, destination.name)
        self.manifest = last if isinstance(last := self.output.manifest, Manifest) else None
        self.catalogue, self.fault = None, ""
        try:
            self.catalogue = vouched_catalogue(self.output)
        except InputError as error:
            self.fault = f"{error.reject.path}: {error.reject.reason}"

    @property
    def exists(self) -> bool:
        return bool(self.manifest or self.catalogue or self.fault)

    @property
    def classes(self) -> list[str]:
        if not self.manifest:
            return self.catalogue.header.classes if self.catalogue else []
        return self.manifest.class_names

    @property
    def had_splits(self) -> bool:
        """Tells whether the last run divided its inputs, or may have, for all that is known."""
        if not self.manifest:
            return self.exists
        settings = self.manifest.config
        if "train_size" not in settings:
            # The tiles of format versions 1 and 2 have a catalogue only if they have splits.
            return bool(self.catalogue or self.fault)
        others = any(map(settings.get, ("folds", "split_by", "split_column")))
        return others or settings.get("train_size", 1) < 1

    def rows(self) -> Iterable[CatalogueRow] | None:
        """Returns None if there was a dataset, but nothing tells what its inputs were."""
        if self.catalogue or not self.exists:
            return self.catalogue.rows() if self.catalogue else ()
        with contextlib.suppress(InputError, FileNotFoundError):
            if self.manifest and self._in_records and Place.of(self.destination).has_its_files():
                splits = self._in_records(self.destination, self.manifest)
                return (CatalogueRow(name, split) for split in splits for name in splits[split])
        return None
