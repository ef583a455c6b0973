"""Every job gives on each runner and store what it gives locally."""

import os

import apache_beam as beam
import psutil
import pytest

import recordmill
from tests.cases import CASES, comparable, coordinates, make_inputs
from tests.helpers import JOBS, changed, run_process, snapshot

ON_FLINK = pytest.mark.xdist_group("flink")
# All jobs share one adapter for Beam's sink, and test_dask.py runs it with each.
CHOSEN = [case for case in CASES if "auto" not in case] + ["coordinates-auto", "pairs-auto"]
# One for each client that a fork must not inherit: ours, TensorStore's, and a converter's.
WITH_FORKED_WORKERS = ("pairs", "partitions-zarr", "build")


def label_batched_requests(monkeypatch):
    """Beam's sink renames in batches, and the emulator drops the parts that have no Content-ID."""
    from google.cloud.storage.batch import MIMEApplicationHTTP

    make = MIMEApplicationHTTP.__init__

    def make_labelled(part, method, uri, headers, body):
        headers["Host"] = "127.0.0.1"
        make(part, method, uri, headers, body)
        part["Content-ID"] = f"<{id(part)}>"
        if not body:
            part.set_payload(part.get_payload() + "\r\n")

    monkeypatch.setattr(MIMEApplicationHTTP, "__init__", make_labelled)


def test_every_job_has_a_case():
    assert {command("in", "out")[0] for command in CASES.values()} == set(JOBS)


@pytest.mark.parametrize("case", CHOSEN)
@pytest.mark.parametrize(
    "runner",
    ["prism", *(pytest.param(name, marks=ON_FLINK) for name in ("flink", "embedded_flink"))],
)
def test_runners(case, runner, request, tmp_path):
    flags = request.getfixturevalue(runner)
    expected = request.getfixturevalue("expected")
    result = run_process(*CASES[case](tmp_path / "in", tmp_path / "out"), *flags)
    assert comparable(case, snapshot(tmp_path / "out")) == expected
    assert "Traceback" not in result.stderr
    assert "local path" not in result.stderr


def upload_inputs(case, folder, bucket):
    """Only those that the case reads, since the emulators take their time over each."""
    words = " ".join(CASES[case]("in", "out"))
    for name, data in snapshot(folder).items():
        if f"in/{name.partition('/')[0]}" in words:
            bucket.put(f"in/{name}", data)


@pytest.mark.parametrize("case", CHOSEN)
def test_object_stores(case, bucket, expected, cli, tmp_path, monkeypatch):
    upload_inputs(case, tmp_path / "in", bucket)
    command = [*CASES[case](f"{bucket.url}/in", f"{bucket.url}/out"), "--json"]
    if bucket.scheme == "gs" and case.endswith("auto"):
        label_batched_requests(monkeypatch)
    if case in WITH_FORKED_WORKERS:
        run_process(*command, "--direct_num_workers=2")
    else:
        cli(*command, "--direct_num_workers=1")
    assert comparable(case, bucket.snapshot("out/")) == expected
    assert cli(*command).json["status"] == "up to date"


@pytest.mark.parametrize("case", ["coordinates", "coordinates-auto", "build", "tiles"])
def test_a_portable_runner_with_nothing_local(case, prism, s3_bucket, expected, tmp_path):
    upload_inputs(case, tmp_path / "in", s3_bucket)
    run_process(*CASES[case](f"{s3_bucket.url}/in", f"{s3_bucket.url}/out"), *prism)
    assert comparable(case, s3_bucket.snapshot("out/")) == expected


def test_write_dataset_in_a_pipeline_of_ones_own(prism, tmp_path):
    records = [{"uid": number, "x": number / 2} for number in range(50)]
    with beam.Pipeline(argv=prism) as pipeline:
        rows = pipeline | beam.Create(records)
        rows | recordmill.transforms.WriteDataset(tmp_path / "out", train_size=0.8)
    stored = recordmill.RecordReader(tmp_path / "out", split="all", decode="schema")
    assert sorted(stored, key=lambda record: record["uid"]) == records


def test_a_workers_error_reaches_the_user_and_nothing_is_left(prism, tmp_path):
    make_inputs(tmp_path / "in")
    command = changed(*coordinates(tmp_path / "in", tmp_path / "out", "--margin=9,9,9", *prism))
    with open(tmp_path / "in/a.h5", "r+b") as file:
        file.seek(200_000)
        file.write(bytes(5000))
    marked = os.environ | {"MARK": str(tmp_path)}
    lines = run_process(*command, expect=1, env=marked).stderr.splitlines()
    assert lines[0].startswith("recordmill: 1 of 2 inputs rejected.")
    assert "a.h5:af: the HDF5 file is damaged" in lines[1]
    assert len(lines) == 2
    assert not snapshot(tmp_path / "out")
    environments = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
    assert not any(variables.get("MARK") == str(tmp_path) for variables in environments)
