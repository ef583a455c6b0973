"""`recordmill versions`, `diff`, `checkout` and `prune`. None of them imports Beam."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from rich import filesize

from recordmill.cli import display
from recordmill.cli.display import counted, printable
from recordmill.cli.flags import parse_tool
from recordmill.dataset import history
from recordmill.dataset.versions import id_of
from recordmill.engine.job import load_job
from recordmill.registry import job_names
from recordmill.schemas.versions import CheckoutConfig, DiffConfig, PruneConfig, VersionsConfig

_MOST_LINES = 200


def run_versions(words: Sequence[str]) -> int:
    """List a dataset's versions, with their counts, their disk and what changed."""
    config, as_json = parse_tool(VersionsConfig, "versions", words)
    versions = history.describe_versions(history.find_dataset(config.path))
    if as_json:
        print(json.dumps(versions))
        return 0
    rows = [
        {
            "version": each["version"],
            "id": each["id"],
            "time (UTC)": each["created"].replace("T", " ")[: len("2000-01-01 00:00")],
            "records": each["records"],
            "own disk": filesize.decimal(each["own_bytes"]),
            "inputs": history.what_changed(each),
        }
        for each in versions
    ]
    display.print_table(rows, most_rows=len(rows))
    return 0


def run_diff(words: Sequence[str]) -> int:
    """Show the inputs, settings and classes that differ between two versions."""
    config, as_json = parse_tool(DiffConfig, "diff", words)
    found = history.compare_versions(history.find_dataset(config.path), config.first, config.second)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
        return 0
    lines = [f"setting  {name}: {old} -> {new}" for name, (old, new) in found.settings.items()]
    if found.classes:
        lines.append("classes  " + " -> ".join(", ".join(each) for each in found.classes))
    by_kind = {
        "added": found.added,
        "removed": found.removed,
        "changed": found.changed,
        "renamed": [f"{found.earlier_names[name]} -> {name}" for name in found.renamed],
        "moved": ["{}: {} -> {}".format(name, *found.splits[name]) for name in found.moved],
    }
    for kind, names in by_kind.items():
        lines += [f"{kind:<8} {name}" for name in names[:_MOST_LINES]]
        if len(names) > _MOST_LINES:
            lines.append(f"... and {len(names) - _MOST_LINES:,} more; --json gives all.")
    counts = ", ".join(f"{len(names):,} {kind}" for kind, names in by_kind.items() if names)
    lines.append(f"diff: {counts or 'the same inputs'}.")
    print(printable("\n".join(lines)))
    return 0


def run_checkout(words: Sequence[str]) -> int:
    """Make an earlier version's data current again, or give it a folder of its own."""
    config, as_json = parse_tool(CheckoutConfig, "checkout", words)
    dataset = history.find_dataset(config.path)
    if config.to:
        version = history.check_out_to(dataset, config.version, config.to)
        outcome = f"version {config.version} is in {config.to}"
    else:
        version = history.check_out(dataset, config.version)
        outcome = f"version {version.dataset_version} is current"
        if version.dataset_version != config.version:
            outcome += f", with the data of version {config.version}"
    result = {"dataset_version": version.dataset_version, "dataset_id": id_of(version)}
    result |= {"status": "done", "output": config.to or dataset.folder}
    print(json.dumps(result) if as_json else printable(f"checkout: {outcome}."))
    return 0


def _derived_inputs(job: str, name: str) -> Sequence[str]:
    return load_job(job).derived_inputs(name) if job in job_names() else ()


def run_prune(words: Sequence[str]) -> int:
    """Delete a dataset's older versions, or one input's records from every version."""
    config, as_json = parse_tool(PruneConfig, "prune", words)
    dataset = history.find_dataset(config.path)
    result: dict[str, Any] = {"status": "done"}
    lines = []
    if config.keep:
        result |= history.prune(dataset, config.keep)
        deleted, freed = counted(len(result["deleted"]), "version"), result["freed_bytes"]
        lines.append(f"prune: deleted {deleted}, of {filesize.decimal(freed)}.")
    if config.input is not None:
        from recordmill.dataset.withdrawal import withdraw

        records = withdraw(dataset, config.input, _derived_inputs)
        result["withdrawn"] = [{"version": key, "records": count} for key, count in records.items()]
        lines.append(
            f"prune: took {config.input} out of {counted(len(records), 'version')}. Remove its "
            "files too, or the next run converts it again. Checkouts and exports keep their copies."
        )
    print(json.dumps(result) if as_json else printable("\n".join(lines)))
    return 0
