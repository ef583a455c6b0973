"""Resampling and normalising CT beside nnU-Net's functions, and reading DICOM beside SimpleITK.

nnU-Net and what it imports for this are fetched into the benchmark's folder, without PyTorch.
"""

import argparse
import os
import subprocess
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of

SHAPE, SPACING, NEW_SPACING = (300, 512, 512), (1.5, 0.8, 0.8), (2.0, 1.0, 1.0)
PEERS = "nnunetv2==2.8.1", "batchgenerators==0.25.5", "scikit-image==0.25.2", "lazy-loader"
_TIMED = "import sys, time; {}; start = time.time(); {}; print(time.time() - start)"
READERS = {
    "recordmill": _TIMED.format(
        "import pydicom; from recordmill import open_array", "open_array(sys.argv[1]).read()"
    ),
    "SimpleITK": _TIMED.format(
        "import SimpleITK as sitk",
        "sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(sys.argv[1]))",
    ),
}


def made_up_ct(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A noisy body in air, with ten organs."""
    rng, mask = np.random.default_rng(seed), np.zeros(SHAPE, np.uint8)
    z, y, x = np.ogrid[tuple(slice(-1, 1, side * 1j) for side in SHAPE)]
    for number, (cz, cy, cx) in enumerate(rng.uniform(-0.5, 0.5, (10, 3)), 1):
        radius = rng.uniform(0.12, 0.3)
        mask[((z - cz) ** 2 + (y - cy) ** 2) < radius**2 - (x - cx) ** 2] = number
    image = rng.integers(-30, 30, SHAPE, np.int16) + 40 * mask.astype(np.int16)
    return np.where(y**2 + x**2 < 0.8, image, np.int16(-1000)), mask


def nnunet_case(folder: Path, name: str) -> None:
    """It is given the figures that we fitted, and stores plain arrays, with no patches or sync."""
    import json

    import SimpleITK as sitk

    # Its resampling uses PyTorch only to tell a tensor from an array.
    sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {}))
    from nnunetv2.preprocessing.normalization.default_normalization_schemes import CTNormalization
    from nnunetv2.preprocessing.resampling import default_resampling as resampling

    manifest = json.loads((folder / "out/.recordmill/patches.manifest.json").read_text())
    (row,) = manifest["details"]["tables"]["normalization"]
    fitted = row | {"percentile_00_5": row["least"], "percentile_99_5": row["most"]}
    image, mask = (
        sitk.GetArrayFromImage(sitk.ReadImage(folder / "task" / kind / f"{name}.nii.gz"))
        for kind in ("imagesTr", "labelsTr")
    )
    image = CTNormalization(False, fitted).run(image.astype(np.float32))
    grids = resampling.compute_new_shape(SHAPE, SPACING, NEW_SPACING), SPACING, NEW_SPACING
    for kind, values, order in ("image", image, 3), ("mask", mask, 1):
        new = resampling.resample_data_or_seg_to_shape(
            values[None], *grids, is_seg=kind == "mask", order=order, force_separate_z=None
        )
        np.save(folder / f"{name}_{kind}.npy", new[0])


def nnunet(folder: Path) -> None:
    sys.path.append(str(folder / "peers"))
    names = [path.name.removesuffix(".nii.gz") for path in (folder / "task/imagesTr").iterdir()]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(nnunet_case, [folder] * len(names), names))


def compare(folder: Path) -> str:
    import recordmill

    distance = differing = voxels = 0
    for record in recordmill.RecordReader(folder / "out", decode="schema"):
        box = tuple(map(slice, record["origin"], record["origin"] + record["image"].shape[:3]))
        image, mask = (
            np.load(folder / f"{record['name']}_{kind}.npy", "r")[box] for kind in ("image", "mask")
        )
        distance = max(distance, np.abs(record["image"][..., 0] - image).max())
        differing += np.count_nonzero(record["mask"][..., 0] != mask)
        voxels += mask.size
    share = distance / np.ptp(np.load(folder / "ct0_image.npy"))
    return f"images differ by {share:.4%} of their range, and {differing:,} of {voxels:,} labels"


def time_resampling(folder: Path, volumes: int, runs: int) -> None:
    from tests.scan_files import save_case

    for at in range(volumes):
        save_case(folder / "task", f"ct{at}", *made_up_ct(at), SPACING)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*install, f"--target={folder}/peers", *PEERS], check=True)
    command = [*RECORDMILL, "patches", f"--image_dir={folder}/task", f"--output_dir={folder}/out"]
    command += ["--patch_size=128,128,128", "--normalize=ct"]
    command.append(f"--spacing={','.join(map(str, NEW_SPACING))}")
    ours = median_of(runs, command, output=folder / "out")
    print(f"{volumes} CT volumes: {ours}", flush=True)
    theirs = measure([sys.executable, "-m", "benchmarks.scans", "nnunet", folder])
    print(f"  nnU-Net: {theirs}; ours is {theirs.seconds / ours.seconds:.1f}x as fast")
    print(f"  {compare(folder)}", flush=True)


def time_reading(folder: Path, runs: int) -> None:
    from pydicom import uid

    from tests import scan_files

    stored = (made_up_ct(0)[0] + 1024).astype(np.uint16)
    for syntax in uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1:
        scale = {"RescaleSlope": 1, "RescaleIntercept": -1024, "BitsStored": 12}
        series = scan_files.slices(stored, SPACING, **scale)
        for each in series:
            scan_files.compress(each, syntax)
        scan_files.save(series, path := folder / syntax.keyword)
        ours, theirs = (median_of(runs, [sys.executable, "-c", e, path]) for e in READERS.values())
        ratio = theirs.seconds / ours.seconds
        print(f"A series, {syntax.keyword}: {ours}; SimpleITK: {theirs}; {ratio:.2f}x as fast")
        print(f"  after the imports: {float(ours.stdout):.2f} s and {float(theirs.stdout):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=4)
    with benchmark(parser) as (arguments, folder):
        time_reading(folder, arguments.runs)
        if arguments.volumes:
            time_resampling(folder, arguments.volumes, arguments.runs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["nnunet"]:
        nnunet(Path(sys.argv[2]))
    else:
        main()
