"""What is fitted to a dataset once: kept in its versions, and lent to scans for inference."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from recordmill.dataset.parent import Parent
from recordmill.engine.split_outputs import split_destination
from recordmill.errors import UsageError
from recordmill.formats.files import stat_input
from recordmill.inputs.input import Input
from recordmill.jobs.patches.scales import Scale
from recordmill.schemas.manifest import Manifest, Row
from recordmill.schemas.patches import AUTO, Method, PatchesConfig
from recordmill.schemas.splits import is_training
from recordmill.storage import FileInfo

# The settings that a model was trained with.
_OF_THE_IMAGES = "patch_size", "pad", "channels", "normalize", "orientation", "spacing_unit"
_OF_THE_MASKS = "class_ids", "class_names", "ignore_label", "segments", "overlaps"
# Those that `ct` was fitted under.
_DECIDING_CT = "normalize", "channels", "class_ids", "ignore_label", "segments", "settings_from"


class Fitted(NamedTuple):
    """A field is empty if it is yet to be fitted."""

    orientation: str = ""
    spacing: tuple[float, ...] = ()
    ct_scales: Mapping[int, Scale] = {}
    """By channel."""
    segments: tuple[str, ...] = ()
    channel_names: tuple[str, ...] = ()
    channels: int = 0
    """This and the names bind only the scans that are cut for another dataset's model."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Fitted":
        tables: Any = manifest.details.tables
        space = tables.get("spacing", [{}])[0]
        return cls(
            orientation=space.get("orientation", ""),
            spacing=tuple(space[axis] for axis in "zyx" if axis in space),
            ct_scales={
                row["channel"]: Scale(*(row[name] for name in Scale._fields))
                for row in tables.get("normalization", ())
                if row["method"] == "ct"
            },
            segments=tuple(row["name"] for row in tables.get("segments", ())),
        )

    def tables(
        self, unit: str, methods: Sequence[Method], config: PatchesConfig
    ) -> dict[str, list[Row]]:
        space: Row = {"unit of spacing": unit, "orientation": self.orientation}
        space |= dict(zip("zyx"[3 - len(self.spacing) :], self.spacing, strict=True))
        blank = dict.fromkeys(Scale._fields, "") if self.ct_scales else {}
        scales = {at: scale._asdict() for at, scale in self.ct_scales.items()}
        kind, first = ("mask channel", 0) if config.overlaps == "channels" else ("class", 1)
        tables: dict[str, list[Row]] = {
            "spacing": [{name: value for name, value in space.items() if value}],
            "normalization": [
                {"channel": at, "method": method, **scales.get(at, blank)}
                for at, method in enumerate(methods)
            ],
            "segments": [{kind: at, "name": name} for at, name in enumerate(self.segments, first)],
        }
        return {title: rows for title, rows in tables.items() if any(rows)}


def _has_left_train(parent: Parent, inputs: Sequence[Input]) -> bool:
    held_out = {each.name for each in inputs if not is_training(each.split)}
    rows = parent.rows() if held_out else ()
    return rows is None or any(row.name in held_out and is_training(row.split) for row in rows)


def kept_from(
    parent: Parent, inputs: Sequence[Input], config: PatchesConfig, notes: list[str]
) -> Fitted:
    """Returns what the last version fitted, as far as it still holds."""
    if not parent.manifest:
        return Fitted()
    kept, before, now = Fitted.of(parent.manifest), parent.manifest.config, config.settings()
    if config.refit:
        return Fitted(segments=kept.segments)
    if before.get("spacing") != AUTO or before.get("orientation") != config.orientation:
        kept = kept._replace(spacing=())
    if len(kept.spacing) != len(config.patch_size):
        kept = kept._replace(spacing=())
    if any(before.get(name) != now[name] for name in _DECIDING_CT):
        kept = kept._replace(ct_scales={})
    if (kept.spacing or kept.ct_scales) and _has_left_train(parent, inputs):
        notes.append("Sources have moved from train to val or test, so all was fitted again.")
        kept = kept._replace(spacing=(), ct_scales={})
    return kept


class TrainingSettings(NamedTuple):
    """What `--settings_from` gives."""

    manifest: Manifest
    file: FileInfo

    @classmethod
    def read(cls, config: PatchesConfig) -> "TrainingSettings":
        destination = split_destination(str(config.settings_from), config, ())
        manifest = Parent(destination).manifest
        if config.settings_from == config.output_dir:
            raise UsageError("--settings_from names --output_dir. Write the new scans elsewhere.")
        if not manifest:
            raise UsageError(f"--settings_from: {config.settings_from} has no dataset of patches.")
        return cls(manifest, stat_input(destination.manifest_path))

    @property
    def fitted(self) -> Fitted:
        rows = self.manifest.details.tables["channels"]
        names = tuple(str(row["name"]).strip().casefold() for row in rows if "name" in row)
        return Fitted.of(self.manifest)._replace(channel_names=names, channels=len(rows))

    def _filled_in(self, config: PatchesConfig, stored: Mapping[str, Any]) -> PatchesConfig:
        given = config.model_dump(exclude_unset=True)
        try:
            return PatchesConfig.model_validate({**stored, **given})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"With the settings of {config.settings_from}, {reason}.") from error

    def for_images(self, config: PatchesConfig) -> PatchesConfig:
        stored = {name: self.manifest.config.get(name) for name in _OF_THE_IMAGES}
        stored["spacing"] = self.fitted.spacing
        return self._filled_in(config, {name: each for name, each in stored.items() if each})

    def for_masks(self, config: PatchesConfig) -> PatchesConfig:
        stored = {name: self.manifest.config.get(name) for name in _OF_THE_MASKS}
        return self._filled_in(
            config, {name: e for name, e in stored.items() if e not in (None, [])}
        )
