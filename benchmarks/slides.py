"""Tiling and patch sampling on a generated slide, beside plain OpenSlide loops."""

import argparse
import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of

BASELINE = [sys.executable, "-m", "benchmarks.slides", "baseline"]
TILE_PX, TILE_UM, SPAN = 299, 302, 604
PATCHES, PATCH_PX, DOWNSAMPLE = 2000, 256, 4


def every_tile(folder: str) -> None:
    """Reads and filters every grid position, and encodes and writes those that pass."""
    import openslide

    slide, kept = openslide.OpenSlide(f"{folder}/slide.tif"), []
    with open(f"{folder}/baseline", "wb") as output:
        for y in range(0, slide.dimensions[1] - SPAN + 1, SPAN):
            for x in range(0, slide.dimensions[0] - SPAN + 1, SPAN):
                region = slide.read_region((x, y), 0, (SPAN, SPAN)).convert("RGB")
                tile = region.resize((TILE_PX, TILE_PX), Image.Resampling.LANCZOS)
                if (np.asarray(tile.convert("HSV"))[..., 1] < 0.05 * 255).mean() <= 0.6:
                    tile.save(buffer := io.BytesIO(), "JPEG", quality=95)
                    output.write(buffer.getvalue())
                    kept.append((x + SPAN // 2, y + SPAN // 2))
    np.save(f"{folder}/kept", kept)


def reopened_patches(folder: str) -> None:
    """Opens the slide and its cached mask for every patch, on two threads."""
    from concurrent.futures import ThreadPoolExecutor

    import openslide

    def patch(seed: int) -> None:
        rng, span = np.random.default_rng(seed), PATCH_PX * DOWNSAMPLE
        with openslide.OpenSlide(f"{folder}/slide.tif") as slide:
            mask = np.asarray(Image.open(f"{folder}/slide_MASK.png"))
            scale = slide.dimensions[0] / mask.shape[1]
            while True:
                x, y = (int(rng.integers(size - span)) for size in slide.dimensions)
                if (
                    mask[
                        int(y / scale) : int((y + span) / scale),
                        int(x / scale) : int((x + span) / scale),
                    ].mean()
                    > 85
                ):
                    np.asarray(slide.read_region((x, y), 1, (PATCH_PX, PATCH_PX)).convert("RGB"))
                    return

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(patch, range(PATCHES)))


def loader_patches(folder: str) -> None:
    from recordmill.loaders import SlideDataset

    loader = SlideDataset(folder, ".tif", PATCH_PX, DOWNSAMPLE)
    for _ in range(PATCHES // 8):
        loader.get_minibatch_np(8)


def main() -> None:
    from recordmill import RecordReader, Tile
    from recordmill.jobs.tiles.demo import write_slide

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=40_960)
    with benchmark(parser) as (arguments, folder):
        write_slide(folder / "slide.tif", arguments.side, arguments.side)
        loop = measure([*BASELINE, "every_tile", folder])
        flags = [f"--tile_px={TILE_PX}", f"--tile_um={TILE_UM}", f"--output_dir={folder}/out"]
        ours = median_of(
            arguments.runs,
            [*RECORDMILL, "tiles", "--slides", folder / "slide.tif", *flags, "--force"],
        )
        theirs = set(map(tuple, np.load(Path(folder, "kept.npy")).tolist()))
        found = {tile[2:] for tile in RecordReader(folder / "out", decode=Tile.decode)}
        print(
            f"{arguments.side**2 / 1e9:.1f} gigapixels; the loop keeps {len(theirs):,} tiles: "
            f"{loop}"
        )
        print(
            f"  recordmill: {ours}, {loop.seconds / ours.seconds:.1f}x; {len(found ^ theirs)} "
            "tiles differ"
        )
        # The first run makes the mask, which both then find in place.
        ours = median_of(max(arguments.runs, 3), [*BASELINE, "loader_patches", folder])
        loop = measure([*BASELINE, "reopened_patches", folder])
        print(
            f"{PATCHES:,} patches; reopening: {loop}; the loader: {ours}, "
            f"{loop.seconds / ours.seconds:.1f}x"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["baseline"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main()
