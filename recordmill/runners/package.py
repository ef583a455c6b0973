"""The recordmill that is running: a digest of it, and a wheel for Beam's stock image.

An installed package has no source tree for Beam's --setup_file to build, so the wheel is made from
the modules themselves. Its requirements are pinned to this machine's versions, so that the workers
write the same bytes as a local run.
"""

import base64
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from recordmill.registry import ENTRY_POINTS
from recordmill.version import VERSION

# These may lie outside the package's own folder; see setup.py.
_PACKAGES = ("recordmill", "recordmill.pipelines", "recordmill.transforms", "recordmill.schemas")
# Beam's image has Beam with its cloud extras, and no worker imports TensorFlow.
_WORKER_EXTRAS = ("", "arrays", "aws", "hdf5", "proteins", "slides")


def _pinned_requirements() -> list[str]:
    pins = set()
    for requirement in map(Requirement, importlib.metadata.requires("recordmill") or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in _WORKER_EXTRAS):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                pins.add(f"{requirement.name}=={importlib.metadata.version(requirement.name)}")
    return sorted(pins)


def _record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def _modules() -> dict[str, bytes]:
    contents = {}
    for package in _PACKAGES:
        root = Path(str(importlib.resources.files(package)))
        for module in sorted(root.rglob("*.py")):
            name = "/".join([*package.split("."), *module.relative_to(root).parts])
            contents[name] = module.read_bytes()
    return contents


@functools.cache
def installed() -> dict[str, str]:
    """Returns what every worker must have in common with the driver, to write the same bytes."""
    digest = hashlib.sha256(repr(sorted(_modules().items())).encode()).hexdigest()
    return {
        "Python": "{}.{}".format(*sys.version_info),
        "recordmill": f"{VERSION} (code {digest[:8]})",
    } | {name: importlib.metadata.version(name) for name in ("apache-beam", "numpy", "isal")}


def build_wheel(folder: str) -> str:
    contents = _modules()
    info = f"recordmill-{VERSION}.dist-info"
    metadata = ["Metadata-Version: 2.1", "Name: recordmill", f"Version: {VERSION}"]
    metadata += [f"Requires-Dist: {pin}" for pin in _pinned_requirements()]
    contents[f"{info}/METADATA"] = "\n".join([*metadata, ""]).encode()
    contents[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    jobs = importlib.metadata.distribution("recordmill").entry_points.select(group=ENTRY_POINTS)
    lines = [f"[{ENTRY_POINTS}]", *(f"{each.name} = {each.value}" for each in jobs)]
    contents[f"{info}/entry_points.txt"] = "\n".join(lines).encode()
    record = "".join(_record_line(*entry) for entry in contents.items()) + f"{info}/RECORD,,\n"
    contents[f"{info}/RECORD"] = record.encode()

    path = os.path.join(folder, f"recordmill-{VERSION}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return path
