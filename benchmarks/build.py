"""A million small records from the build job, and from a TFRecordWriter loop."""

import argparse
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.measure import RECORDMILL, benchmark, median_of

CONVERTER = """
import numpy as np

def convert(sample):
    for step, row in enumerate(np.load(sample.path)):
        yield {"values": row, "name": sample.name, "step": step}
"""


def write_with_tensorflow(folder: Path) -> None:
    """As TensorFlow's own tutorial does it."""
    import tensorflow as tf

    convert, train = runpy.run_path(str(folder / "mine.py"))["convert"], tf.train
    (folder / "out").mkdir()
    with tf.io.TFRecordWriter(str(folder / "out/train")) as writer:
        for path in sorted(folder.glob("in/*.npy")):
            for record in convert(SimpleNamespace(path=path, name=path.name)):
                name = record["name"].encode()
                features = {
                    "values": train.Feature(float_list=train.FloatList(value=record["values"])),
                    "name": train.Feature(bytes_list=train.BytesList(value=[name])),
                    "step": train.Feature(int64_list=train.Int64List(value=[record["step"]])),
                }
                example = train.Example(features=train.Features(feature=features))
                writer.write(example.SerializeToString())


def make_arrays(folder: Path, inputs: int, records_each: int) -> None:
    (folder / "in").mkdir()
    (folder / "mine.py").write_text(CONVERTER)
    for number in range(inputs):
        rows = np.random.default_rng(number).random((records_each, 16), np.float32)
        np.save(folder / f"in/{number:05}.npy", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=1000)
    parser.add_argument("--records_each", type=int, default=1000)
    with benchmark(parser) as (arguments, folder):
        make_arrays(folder, arguments.inputs, arguments.records_each)
        output, runs = folder / "out", arguments.runs
        loop = [sys.executable, "-m", "benchmarks.build", "baseline", folder]
        baseline = median_of(runs, loop, output=output)
        print(f"{arguments.inputs * arguments.records_each:,} records; TensorFlow: {baseline}")
        command = [*RECORDMILL, "build", f"--inputs={folder}/in", f"--output_dir={output}"]
        command.append(f"--convert={folder}/mine.py:convert")
        for flags in ([], ["--shuffle=records"], ["--shards=auto"]):
            ours = median_of(runs, [*command, *flags], output=output)
            speed = baseline.seconds / ours.seconds
            print(f"  {' '.join(flags) or 'defaults'}: {ours}, {speed:.1f}x the speed")
        print(f"  up to date: {median_of(runs, [*command, *flags])}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["baseline"]:
        write_with_tensorflow(Path(sys.argv[2]))
    else:
        main()
