"""Both jobs, on the FIB-25 sample."""

import numpy as np
import pytest

from tests.helpers import (
    REAL_DATA,
    assert_balanced,
    load_volume,
    needs_real_data,
    read_coordinates,
    run_process,
)


@pytest.mark.slow
@needs_real_data
def test_segmentation_to_coordinates(tmp_path):
    run_process(
        *("partitions", "--input_volume", f"{REAL_DATA}/volumes/fib25_segmentation.h5:stack"),
        *("--output_volume", "af.h5:af", "--lom_radius", "24,24,24", "--min_size", 10000),
        *("--thresholds", "0.025,0.05,0.075,0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9"),
        cwd=tmp_path,
    )
    partitions, _ = load_volume(f"{tmp_path}/af.h5:af")
    assert np.array_equal(partitions, load_volume(f"{REAL_DATA}/volumes/fib25_partitions.h5:af")[0])

    run_process(
        *("coordinates", "--partition_volumes", "fib25:af.h5:af", "--margin", "24,24,24"),
        *("--coordinate_output", "coords.gz"),
        cwd=tmp_path,
    )
    centers, names = read_coordinates([tmp_path / "coords.gz"])
    assert len(centers) == 15_458_142
    assert_balanced(centers, names, {"fib25": partitions}, (24, 24, 24), 1_104_153)
