import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml

import recordmill
from recordmill import RecordmillError, storage
from recordmill.storage.objects import ObjectStore
from tests.cases import make_inputs
from tests.helpers import (
    ROOT,
    changed,
    random_partitions,
    running_job,
    save_volume,
    snapshot,
    without_the_store,
)
from tests.runners.servers import LOOPBACK, free_port

LARGE = np.random.default_rng(0).bytes(1 << 20) * 35


def command(bucket, *more):
    return [
        *("coordinates", f"--partition_volumes=v:{bucket.url}/v.h5:af", "--margin=0,0,0"),
        *(f"--coordinate_output={bucket.url}/c.gz", "--json", *more),
    ]


def put_volume(bucket, values, key="v.h5", **options):
    with tempfile.TemporaryDirectory() as folder:
        save_volume(Path(folder) / "v.h5", values, **options)
        return bucket.put(key, (Path(folder) / "v.h5").read_bytes())


@pytest.mark.parametrize("size", [0, 5, 16 << 20, len(LARGE)])
def test_write_move_read_and_remove(size, bucket):
    first, second = f"{bucket.url}/a/x", f"{bucket.url}/a/b/größe #1?[2]%20"
    with storage.create(first) as file:
        for start in range(0, size, 1 << 20):
            file.write(LARGE[start : min(start + (1 << 20), size)])
    storage.move(first, second)
    assert bucket.snapshot() == {"a/b/größe #1?[2]%20": LARGE[:size]}
    assert storage.read_bytes(second, 2, 100) == LARGE[:size][2:102]
    assert list(storage.list_files(f"{bucket.url}/a", recursive=True)) == [storage.stat(second)]
    assert not list(storage.list_files(f"{bucket.url}/a"))
    assert storage.stat(first) is None
    with pytest.raises(FileNotFoundError):
        storage.move(first, second)
    bucket.put("ab", b"beside")
    storage.remove_tree(f"{bucket.url}/a")
    assert bucket.snapshot() == {"ab": b"beside"}


@pytest.mark.parametrize("size", [5, len(LARGE)])
def test_a_failed_write_publishes_nothing(size, bucket):
    def fail_midway():
        with storage.create(bucket.put("x", b"before")) as file:
            file.write(LARGE[:size])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert bucket.snapshot() == {"x": b"before"}
    if bucket.scheme == "s3":
        assert "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.name)


def test_an_object_replaced_while_it_is_read(s3_bucket):
    with storage.open_file(s3_bucket.put("x", b"first")) as file:
        s3_bucket.put("x", b"other")
        with pytest.raises(RecordmillError, match="changed while it was being read"):
            file.read()


def test_reruns(bucket, cli):
    put_volume(bucket, random_partitions((9, 9, 9)))
    bucket.put("c-00007-of-00008.gz", b"mine")
    assert "--overwrite" in cli(*command(bucket, "--shards=3"), expect=1).err
    cli(*command(bucket, "--shards=3", "--overwrite"))
    put_volume(bucket, random_partitions((9, 9, 10)))
    assert cli(*command(bucket, "--shards=3")).json["status"] == "done"
    cli(*command(bucket))
    ends = "blocks.npy", "manifest.json", "catalogue.jsonl.gz", "digests"
    own = {f".recordmill/c.gz.{end}" for end in ends}
    assert without_the_store(bucket.snapshot()).keys() == {"v.h5", "c.gz", *own}

    # Its history is as on a disk.
    folder, last = bucket.url, bucket.snapshot()["c.gz"]
    assert [each["version"] for each in cli("versions", folder, "--json").json] == [1, 2, 3]
    cli("checkout", folder, 3, "--to=third")
    cli("checkout", folder, 1)
    assert len(bucket.snapshot("c-")) == 3
    assert cli("prune", folder, "--keep=1", "--json").json["deleted"] == [1, 2, 3]
    assert snapshot("third")["c.gz"] == last
    cli("verify", folder)
    assert not storage.create_if_absent(f"{folder}/v.h5", b"")
    assert bucket.snapshot()["v.h5"]


def test_missing_objects_and_buckets(bucket, cli):
    assert "v.h5:af: there is no such file" in cli(*command(bucket), expect=1).err
    put_volume(bucket, random_partitions((9, 9, 9)))
    elsewhere = f"--coordinate_output={bucket.url}x/c.gz"
    assert "there is no such bucket" in cli(*changed(*command(bucket, elsewhere)), expect=1).err


def test_an_unreachable_store_is_not_a_reject(s3_bucket, cli, monkeypatch):
    put_volume(s3_bucket, random_partitions((9, 9, 9)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    unreachable = type(storage._store(s3_bucket.url))()
    monkeypatch.setattr(storage._store(s3_bucket.url), "fetch", unreachable.fetch)
    failure = cli(*command(s3_bucket, "--max_rejects=all"), expect=1).json
    assert "Check the credentials, permissions and network" in failure["error"]
    assert not failure["rejects"]


def test_the_next_run_clears_what_a_killed_one_left(s3_bucket, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    put_volume(s3_bucket, random_partitions((9, 9, 9)))
    with running_job(command(s3_bucket, "--per_partition=5e6"), after="Shuffling"):
        pass
    (origin,) = [key for key in s3_bucket.snapshot() if ".staging" in key]
    s3_bucket.client.create_multipart_upload(Bucket=s3_bucket.name, Key=origin + "-part")
    assert sum(file.stat().st_size for file in tmp_path.glob("recordmill-*/*")) > 80e6
    cli(*command(s3_bucket))
    assert not any(".staging" in key for key in s3_bucket.snapshot())
    assert "Uploads" not in s3_bucket.client.list_multipart_uploads(Bucket=s3_bucket.name)
    assert not list(tmp_path.glob("recordmill-*"))


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (32, 32, 32), "compression": "gzip"},
        {"chunks": (64, 64, 64), "compression": "gzip"},
        {"chunks": (1, 128, 320)},
        {},
    ],
)
@pytest.mark.parametrize("job", ["coordinates", "partitions"])
def test_each_pass_fetches_at_most_twice_the_volume(job, layout, s3_bucket, cli, monkeypatch):
    values = random_partitions((96, 128, 320))
    url = put_volume(s3_bucket, values, **layout)
    fetched, fetch = [], ObjectStore._fetch_whole

    def count(store, path, version, start, stop):
        fetched.append((stop - start) * (path == url))
        return fetch(store, path, version, start, stop)

    monkeypatch.setattr(ObjectStore, "_fetch_whole", count)
    partitions = ["partitions", f"--input_volume={url}:af", "--output_volume=af.h5:af"]
    words = {
        "coordinates": command(s3_bucket, "--coordinate_output=c.gz", "--margin=8,8,8"),
        "partitions": [*partitions, "--lom_radius=8,8,8", "--thresholds=0.3"],
    }
    cli(*changed(*words[job]), "--direct_num_workers=1")
    # A new input is read once whole for its digest, before the two passes.
    times_fetched = sum(fetched) / storage.stat(url).size
    per_pass = (times_fetched - 1) / 2
    print(f"{per_pass:.2f} times the file per pass, in {len(fetched)} requests")
    assert 0.5 < per_pass < 2


def test_the_kubernetes_cronjob(s3_bucket, tmp_path):
    import kubernetes_validate

    config_map, cron_job = yaml.safe_load_all(
        (ROOT / "run_configs/schedules/cronjob.yaml").read_text()
    )
    for resource in (config_map, cron_job):
        kubernetes_validate.validate(resource, "1.31", strict=True)
    (container,) = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    for name, text in config_map["data"].items():
        (tmp_path / name).write_text(text)
    mount = container["volumeMounts"][0]["mountPath"]
    words = [
        word.replace(mount, str(tmp_path)) for word in container["command"] + container["args"]
    ]
    variables = {
        each["name"]: each["value"].replace("my-bucket", s3_bucket.name)
        for each in container["env"]
    }
    variables["PATH"] = os.path.dirname(sys.executable)
    put_volume(s3_bucket, random_partitions((55, 55, 55)), "training/af.h5")

    subprocess.run(words, env=os.environ | variables, check=True)

    assert len(s3_bucket.snapshot("training/coords-")) == 8


def test_reading_remote_records(bucket, cli, tmp_path):
    make_inputs(tmp_path / "in")
    for name, data in snapshot(tmp_path / "in/records").items():
        bucket.put(f"records/{name}", data)
    local = list(recordmill.RecordReader(tmp_path / "in/records"))
    for _ in ("scanned", "indexed"):
        reader = recordmill.RecordReader(f"{bucket.url}/records/*")
        assert list(reader) == local
        assert reader.read([99, 3, 50]) == [local[99], local[3], local[50]]
        cli("index", f"{bucket.url}/records")
    assert cli("verify", f"{bucket.url}/records", "--json").json["records"] == 100


def test_a_cache_outlives_the_buckets_shards(bucket, tmp_path):
    out = f"{bucket.url}/cached"
    recordmill.write(({"n": at} for at in range(50)), out, shards=5)
    reader = recordmill.RecordReader(out, features=["n"], cache_dir=tmp_path)
    assert not list(tmp_path.glob("*/*.shard"))
    first = [each["n"] for batch in recordmill.Sampler(reader, 5) for each in reader.read(batch)]
    assert sorted(first) == list(range(50))
    reader.close()
    storage.remove_tree(out)
    assert sorted(each["n"] for each in reader) == list(range(50))
