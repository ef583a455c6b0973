"""A small region beside its whole slide, and the report on many slides beside that on a few."""

import argparse
import json
import os

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.jobs.tiles.demo import write_cohort, write_slide


def small_region(folder, side: int, runs: int) -> None:
    write_slide(slide := folder / "large.tif", side, side)
    (rois := folder / "rois").mkdir()
    low, high = 0.25 * side, 0.35 * side
    ring = [[low, low], [high, low], [high, high], [low, high], [low, low]]
    (rois / "large.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    command = [*RECORDMILL, "tiles", "--slides", slide, "--tile_px=299", "--tile_um=302"]
    command += ["--output_dir", out := folder / "large", "--json"]
    whole = median_of(runs, command, output=out)
    print(f"{side**2 / 1e9:.1f} gigapixels: {json.loads(whole.stdout)['records']:,} tiles, {whole}")
    for flag in (f"--roi_dir={rois}", "--tiles_per_slide=100", "--qc=both"):
        part = median_of(runs, [*command, flag], output=out)
        print(
            f"  {flag.partition('=')[0]}: {json.loads(part.stdout)['records']:,} tiles, {part}, "
            f"{part.seconds / whole.seconds:.2f} of the time"
        )


def many_slides(folder, count: int, runs: int) -> None:
    write_cohort(root := folder / "cohort", 1, 1024, 768)
    for number in range(1, count):
        for kind, suffix in ("slides", "tif"), ("regions", "geojson"):
            os.link(root / kind / f"case0.{suffix}", root / kind / f"case{number}.{suffix}")
    reports = []
    for slides, out in ("case?.tif", folder / "few"), ("*.tif", folder / "many"):
        command = [*RECORDMILL, "tiles", "--slides", root / "slides" / slides, "--output_dir", out]
        command += ["--tile_px=64", "--tile_um=32", "--roi_dir", root / "regions", "--folds=5"]
        first, again = measure(command), median_of(runs, command)
        page = folder / "page.html"
        reports.append(median_of(runs, [*RECORDMILL, "report", out, "--output", page]))
        print(
            f"{len(list(out.glob('*.tfrecords'))):,} slides: cut {first}; up to date {again}; "
            f"report {reports[-1]}, a page of {page.stat().st_size / 1e6:.1f} MB"
        )
    print(f"  the report takes {reports[1].seconds / reports[0].seconds:.1f}x the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=40_960)
    parser.add_argument("--slides", type=int, default=1000)
    with benchmark(parser) as (arguments, folder):
        small_region(folder, arguments.side, arguments.runs)
        many_slides(folder, arguments.slides, arguments.runs)


if __name__ == "__main__":
    main()
