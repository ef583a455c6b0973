"""One shuffled epoch through a DataLoader with two workers, beside other libraries' own formats.

Run it with the Python that `make test-torch` sets up. The peers are fetched into its folder.
"""

import argparse
import functools
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.measure import benchmark, median_of

# Without their dependencies, which would bring another PyTorch.
PEERS = [
    "boto3==1.45.11",
    "botocore==1.45.11",
    "braceexpand==0.1.7",
    "brotli==1.2.1",
    "catalogue==2.0.10",
    "cramjam==2.15.1",
    "jmespath==1.1.0",
    "lightning-utilities==0.15.3",
    "litdata==0.2.78",
    "mosaicml-streaming==0.13.0",
    "obstore==0.12.1",
    "python-snappy==0.7.3",
    "s3transfer==0.19.5",
    "webdataset==1.0.2",
    "zstd==1.5.7.2",
]
UNUSED_BY_STREAMING = (
    *(
        "transformers",
        "transformers.feature_extraction_utils",
        "transformers.tokenization_utils_base",
    ),
    *("streaming.multimodal", "streaming.text", "streaming.vision"),
)
COUNTS = {"small": 1_000_000, "jpeg": 20_000}
BATCH_SIZES = {"small": 256, "jpeg": 64}
SHARDS, SHARD_BYTES, WORKERS = 32, 64 << 20, 2


def records(kind: str, count: int):
    rng = np.random.default_rng(0)
    if kind == "small":
        pool = [rng.bytes(1000) for _ in range(1009)]
    else:
        from recordmill.jobs.made_up_cells import make_cells

        pool = []
        for seed in range(20):
            Image.fromarray(make_cells(640, 480, seed)[0]).save(
                jpeg := io.BytesIO(), "JPEG", quality=92
            )
            pool.append(jpeg.getvalue())
    return ({"data": pool[at % len(pool)], "label": at % 1000} for at in range(count))


def write_recordmill(folder: Path, kind: str, count: int) -> None:
    import recordmill

    recordmill.write(records(kind, count), folder, shards=SHARDS)
    recordmill.run(recordmill.IndexConfig(paths=[folder]))


def write_tfrecord(folder: Path, kind: str, count: int) -> None:
    """It reads our shards, as one file with its own index."""
    from tfrecord.tools.tfrecord2idx import create_index

    folder.mkdir()
    with open(folder / "all", "wb") as whole:
        for shard in sorted((folder.parent / "recordmill").glob("train-*[0-9]")):
            whole.write(shard.read_bytes())
    create_index(str(folder / "all"), str(folder / "index"))


def write_webdataset(folder: Path, kind: str, count: int) -> None:
    import webdataset

    folder.mkdir()
    with webdataset.ShardWriter(f"{folder}/%03d.tar", count // SHARDS, verbose=0) as writer:
        for at, each in enumerate(records(kind, count)):
            writer.write({"__key__": str(at), "data": each["data"], "cls": each["label"]})


def write_litdata(folder: Path, kind: str, count: int) -> None:
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_bytes=SHARD_BYTES)
    for at, each in enumerate(records(kind, count)):
        cache[at] = each
    cache.done()
    cache.merge()


def write_streaming(folder: Path, kind: str, count: int) -> None:
    from streaming import MDSWriter

    columns = {"data": "bytes", "label": "int"}
    with MDSWriter(out=str(folder), columns=columns, size_limit=SHARD_BYTES) as writer:
        for each in records(kind, count):
            writer.write(each)


def loader(library: str, folder: Path, batch_size: int):
    """Each gives the bytes and the label. Only ours checks checksums."""
    from torch.utils.data import DataLoader

    plain = functools.partial(DataLoader, batch_size=batch_size, num_workers=WORKERS)
    if library == "recordmill":
        import recordmill

        data = recordmill.RecordReader(folder, decode="schema")
        sampler = recordmill.Sampler(data, batch_size, last="exact")
        return DataLoader(
            data, batch_sampler=sampler, collate_fn=recordmill.collate, num_workers=WORKERS
        )
    if library == "tfrecord":
        from tfrecord.torch.dataset import TFRecordDataset

        features = {"data": "byte", "label": "int"}
        return plain(TFRecordDataset(f"{folder}/all", f"{folder}/index", features, 1000))
    if library == "webdataset":
        import webdataset

        tars = sorted(map(str, folder.glob("*.tar")))
        data = webdataset.WebDataset(tars, shardshuffle=SHARDS).shuffle(1000)
        return plain(data.map(lambda each: {"data": each["data"], "label": int(each["cls"])}))
    if library == "litdata":
        import litdata

        data = litdata.StreamingDataset(str(folder), shuffle=True)
        return litdata.StreamingDataLoader(data, batch_size=batch_size, num_workers=WORKERS)
    import streaming

    return plain(streaming.StreamingDataset(local=str(folder), shuffle=True, batch_size=batch_size))


WRITERS = {
    "recordmill": write_recordmill,
    "tfrecord": write_tfrecord,
    "webdataset": write_webdataset,
    "litdata": write_litdata,
    "streaming": write_streaming,
}


def step(action: str, library: str, folder: Path, kind: str, count: int) -> None:
    sys.path.append(str(folder / "peers"))
    if library == "streaming":
        # It imports these for its ready-made datasets, which are not used here.
        for name in UNUSED_BY_STREAMING:
            sys.modules[name] = mock.MagicMock()
    own = folder / kind / library
    if action == "write":
        WRITERS[library](own, kind, count)
        return
    batches, started = loader(library, own, BATCH_SIZES[kind]), time.perf_counter()
    seen = sum(len(batch["label"]) for batch in batches)
    assert 0.99 * count <= seen <= 1.01 * count, seen
    print(time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the number of records")
    parser.add_argument("--libraries", nargs="+", default=list(WRITERS))
    parser.add_argument("--kinds", nargs="+", default=list(COUNTS))
    with benchmark(parser) as (arguments, folder):
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, f"--target={folder}/peers", *PEERS], check=True)
        for kind in arguments.kinds:
            count, ours = int(COUNTS[kind] * arguments.scale), None
            (folder / kind).mkdir()
            for library in arguments.libraries:
                command = [sys.executable, "-m", "benchmarks.pytorch"]
                where = [library, str(folder), kind, str(count)]
                subprocess.run([*command, "write", *where], check=True, stdout=subprocess.DEVNULL)
                os.sync()
                runs = arguments.runs if library == "recordmill" or kind == "jpeg" else 1
                result = median_of(runs, [*command, "read", *where])
                ours, epoch = ours or result, float(result.stdout.split()[-1])
                print(
                    f"{kind}, {library}: {result}; ours is {result.seconds / ours.seconds:.1f}x as "
                    f"fast; {count / epoch:,.0f} records/s within the epoch",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] in (["write"], ["read"]):
        step(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
    else:
        main()
