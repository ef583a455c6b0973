"""The public transforms give what the jobs write."""

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

import recordmill
from recordmill.transforms.sources import ReadPairs, ReadProteins, ReadRecords, ReadTiles
from tests.helpers import read_payloads


@pytest.mark.slow
def test_the_same_records_as_the_jobs(demo):
    pairs = recordmill.PairsConfig(
        image_dir=demo / "micrographs",
        mask_suffix="_mask.png",
        train_size=0.6,
        validation_size=0.2,
        group_by="patient[0-9]+",
        class_ids={0: 0, 127: 1, 254: 2},
    )
    proteins = recordmill.ProteinsConfig(data_dir=demo / "chains", output_dir="unused")
    tiles = recordmill.TilesConfig(
        slides=demo / "slides", tile_px=128, tile_um=96, output_dir="unused"
    )
    with beam.Pipeline("FnApiRunner") as pipeline:
        sources = {
            "pairs/val-*": pipeline
            | ReadPairs(pairs)
            | beam.Filter(lambda each: each[0] == "val")
            | beam.Values(),
            "proteins/records/*.tfrecord": pipeline | ReadProteins(proteins),
            "tiles/*.tfrecords": pipeline | ReadTiles(tiles),
        }
        for pattern, records in sources.items():
            expected = read_payloads(demo.glob(pattern), "")
            assert expected
            payloads = records | f"Encode {pattern}" >> beam.Map(lambda record: record.encode())
            assert_that(payloads, equal_to(expected), pattern)
        assert_that(pipeline | ReadRecords(str(demo / "tiles")), equal_to(expected))


def test_tiles_come_with_their_splits(demo, tmp_path):
    settings = {"slides": demo / "cohort/slides", "roi_dir": demo / "cohort/regions"}
    settings |= {
        "tile_px": 32,
        "tile_um": 64,
        "tiles_per_slide": 2,
        "folds": 2,
        "output_dir": tmp_path,
    }
    recordmill.run(config := recordmill.TilesConfig(**settings))
    expected = [
        (fold, tile)
        for fold in ("fold0", "fold1")
        for tile in recordmill.RecordReader(tmp_path, split=fold, decode=recordmill.Tile.decode)
    ]
    assert len(expected) == 24
    with beam.Pipeline("FnApiRunner") as pipeline:
        assert_that(pipeline | ReadTiles(config), equal_to(expected))


def test_a_missing_input_is_an_error(tmp_path):
    with pytest.raises(recordmill.RecordmillError, match="no TFRecord file"):
        beam.Pipeline("FnApiRunner") | ReadRecords(str(tmp_path))
