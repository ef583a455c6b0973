"""An S3-compatible store that knows no newer checksum, with a key for one prefix alone."""

import base64
import contextlib
import hashlib
import http.client
import http.server
import os
import threading
import urllib.parse

import pytest

from tests.cases import CASES, comparable
from tests.helpers import run_process
from tests.runners.servers import LOOPBACK

ALLOWED = "lab/mine/"


def refusal(method, path, headers, body):
    url = urllib.parse.urlsplit(path)
    query = urllib.parse.parse_qs(url.query, keep_blank_values=True)
    if "delete" in query:
        return None
    key = urllib.parse.unquote(url.path).split("/", 2)[2:]
    if not "".join(query.get("prefix", key)).startswith(ALLOWED):
        return 403, "AccessDenied"
    if any("checksum" in name.lower() or "trailer" in name.lower() for name in headers):
        return 501, "NotImplemented"
    digest = base64.b64encode(hashlib.md5(body).digest()).decode()
    if method == "PUT" and headers.get("Content-MD5", digest) != digest:
        return 400, "BadDigest"
    return None


@pytest.fixture
def strict(s3_bucket):
    """Yields the variables for a process, and the requests that were refused."""
    behind, refused = urllib.parse.urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc, []

    class Gateway(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if found := refusal(self.command, self.path, self.headers, body):
                refused.append(status := found[0])
                data = f"<Error><Code>{found[1]}</Code></Error>".encode()
                headers = [("Content-Length", len(data))]
            else:
                with contextlib.closing(http.client.HTTPConnection(behind)) as store:
                    store.request(self.command, self.path, body, dict(self.headers))
                    response = store.getresponse()
                    status, headers, data = response.status, response.getheaders(), response.read()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with http.server.ThreadingHTTPServer((LOOPBACK, 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        variables = {name: text for name, text in os.environ.items() if "CHECKSUM" not in name}
        yield variables | {"AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{gateway.server_port}"}, refused
        gateway.shutdown()


@pytest.mark.parametrize("case", ["pairs", "pairs-auto", "tiles"])
def test_writing_and_reading(case, strict, s3_bucket, expected, tmp_path):
    variables, refused = strict
    url = f"{s3_bucket.url}/{ALLOWED}".rstrip("/")
    run_process(*CASES[case](tmp_path / "in", url), env=variables)
    assert comparable(case, s3_bucket.snapshot(ALLOWED)) == expected
    assert "up to date" in run_process(*CASES[case](tmp_path / "in", url), env=variables).stdout
    run_process("verify", url, env=variables)
    assert set(refused) == {403}


def test_a_prefix_that_is_not_ones_own(strict, s3_bucket, tmp_path):
    s3_bucket.put("lab/theirs/a.tfrecords", b"1")
    result = run_process("verify", f"{s3_bucket.url}/lab/theirs", env=strict[0], expect=1)
    assert "Check the credentials, permissions and network" in result.stderr
