import json
import os
import runpy
import sys
import uuid
from pathlib import Path

import pytest

from tests.cases import CASES, comparable, make_inputs
from tests.helpers import snapshot
from tests.runners.hosts import own_network
from tests.runners.servers import LOOPBACK, flink_cluster, free_port, get, server, tool, wait_until

GUARD = Path(__file__).parent / "guard"


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """Gives every client dummy credentials, so that none goes looking for real ones."""
    folder = tmp_path_factory.mktemp("offline")
    credentials = dict.fromkeys(["client_id", "client_secret", "refresh_token", "token"], "dummy")
    credentials |= {"type": "authorized_user", "expiry": "2999-01-01T00:00:00Z"}
    (folder / "google.json").write_text(json.dumps(credentials))
    (log := folder / "blocked").touch()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "google.json"),
        "GOOGLE_CLOUD_PROJECT": "dummy",
        "NO_GCE_CHECK": "true",
        "no_proxy": f"{LOOPBACK},localhost",
        "BLOCKED_HOSTS_LOG": str(log),
        "PYTHONPATH": str(GUARD),
    }
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    yield
    assert log.read_text() == "", "something tried to leave loopback"


@pytest.fixture(scope="session")
def s3_server(offline, tmp_path_factory):
    port = free_port()
    os.environ["AWS_ENDPOINT_URL"] = url = f"http://{LOOPBACK}:{port}"
    command = [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", port]
    with server(command, tmp_path_factory.mktemp("moto") / "log"):
        wait_until(lambda: get(url))
        import boto3

        yield boto3.client("s3")


@pytest.fixture(scope="session")
def gs_server(offline, tmp_path_factory):
    address = f"{LOOPBACK}:{(port := free_port())}"
    os.environ["STORAGE_EMULATOR_HOST"] = url = f"http://{address}"
    command = [
        *(tool("fake-gcs-server"), "-scheme", "http", "-host", LOOPBACK, "-port", port),
        *("-backend", "memory", "-external-url", url, "-public-host", address),
    ]
    with server(command, tmp_path_factory.mktemp("gcs") / "log"):
        wait_until(lambda: get(f"{url}/storage/v1/b"))
        from google.cloud import storage

        yield storage.Client()


class Bucket:
    """A new bucket, seen through the vendor's own client."""

    def __init__(self, scheme, client):
        self.scheme, self.client, self.name = scheme, client, uuid.uuid4().hex
        self.url = f"{scheme}://{self.name}"
        client.create_bucket(Bucket=self.name) if scheme == "s3" else client.create_bucket(
            self.name
        )

    def put(self, key, data):
        if self.scheme == "s3":
            self.client.put_object(Bucket=self.name, Key=key, Body=data)
        else:
            self.client.bucket(self.name).blob(key).upload_from_string(data)
        return f"{self.url}/{key}"

    def snapshot(self, prefix=""):
        if self.scheme == "gs":
            blobs = self.client.list_blobs(self.name, prefix=prefix)
            return {blob.name.removeprefix(prefix): blob.download_as_bytes() for blob in blobs}
        entries = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return {
            key.removeprefix(prefix): self.client.get_object(Bucket=self.name, Key=key)[
                "Body"
            ].read()
            for key in (entry["Key"] for entry in entries)
        }


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return Bucket(request.param, request.getfixturevalue(f"{request.param}_server"))


@pytest.fixture
def s3_bucket(s3_server):
    return Bucket("s3", s3_server)


@pytest.fixture(scope="session")
def prism():
    return ["--runner=PrismRunner", f"--prism_location={tool('prism')}"]


@pytest.fixture(scope="session")
def embedded_flink():
    return ["--runner=FlinkRunner", f"--flink_job_server_jar={tool('*flink*job-server*.jar')}"]


@pytest.fixture(scope="session")
def flink(embedded_flink, tmp_path_factory):
    with flink_cluster(tmp_path_factory.mktemp("flink")) as address:
        cluster = [f"--flink_master={address}", "--parallelism=2", "--sdk_worker_parallelism=2"]
        yield [*embedded_flink, *cluster, "--environment_type=LOOPBACK"]


@pytest.fixture
def expected(case, cli, tmp_path):
    make_inputs(tmp_path / "in")
    cli(*CASES[case](tmp_path / "in", tmp_path / "local"), "--direct_num_workers=1")
    return comparable(case, snapshot(tmp_path / "local"))


@pytest.fixture
def network(tmp_path_factory):
    with own_network(tmp_path_factory.mktemp("network")) as hosts:
        yield hosts
