"""Turning a fresh dataset into one as format version 2 had it, for cases that no fixture has."""

import json
import shutil
import zlib
from pathlib import Path


def as_format_2(folder, name, **settings):
    """It then has no versions, no shard store and no catalogue."""
    own = Path(folder, ".recordmill")
    path = own / f"{name}.manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    manifest |= {"format_version": 2, "revision": 2, "config": manifest["config"] | settings}
    manifest["own_files"] = [e for e in manifest["own_files"] if e["name"].endswith(".npy")]
    for file in manifest["files"] + manifest["own_files"]:
        del file["shard"]
    checksum = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    path.write_text(json.dumps(manifest | {"checksum": checksum}))
    shutil.rmtree(own / name)
    (own / f"{name}.catalogue.jsonl.gz").unlink()
