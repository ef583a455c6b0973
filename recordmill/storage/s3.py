"""s3:// paths. Credentials, region and endpoint come from the usual AWS variables and files."""

import base64
import contextlib
import hashlib
import io
import os
import urllib.parse
import zlib
from collections.abc import Iterator
from http import HTTPStatus
from typing import IO, Any, cast

import boto3
import botocore.config
import botocore.exceptions

from recordmill.errors import RecordmillError
from recordmill.storage.base import PARALLEL_REQUESTS, FileInfo
from recordmill.storage.objects import ObjectStore, bucket_and_key, failure, folder_prefix

_FIRST_PART_BYTES = 16 << 20
# An upload has at most 10,000 parts. Doubling their size this often reaches past 5 TB.
_PARTS_PER_DOUBLING = 1000
_READ_ATTEMPTS = 4


def _address(path: str) -> dict[str, str]:
    bucket, key = bucket_and_key(path)
    return {"Bucket": bucket, "Key": key}


def _info(path: str, size: int, entry: Any) -> FileInfo:
    # Whole seconds, because a listing may give more digits than a HEAD request.
    modified_ns = int(entry["LastModified"].timestamp()) * 10**9
    return FileInfo(path, size, modified_ns, zlib.crc32(entry.get("ETag", "").encode()))


def _body(data: bytes | bytearray) -> dict[str, Any]:
    """With the one checksum that every store knows."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}


def _is_amazons(client: Any) -> bool:
    host = urllib.parse.urlsplit(client.meta.endpoint_url).hostname or ""
    return host.endswith((".amazonaws.com", ".amazonaws.com.cn"))


def _suit_other_providers(client: Any) -> bool:
    """Turns off the newer checksums, which several refuse. Returns whether it did.

    It sets the standard variables, since Beam's sink makes a client of its own.
    """
    names = "AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"
    if _is_amazons(client):
        return False
    os.environ.update({name: os.environ.get(name, "when_required") for name in names})
    return True


class _Upload(io.RawIOBase):
    """Sends a large object in parts as it is written. Nothing is visible before `finish`."""

    def __init__(self, client: Any, path: str) -> None:
        self._client = client
        self._address = _address(path)
        self._pending = bytearray()
        self._parts: list[dict[str, Any]] = []

    def write(self, data: Any) -> int:
        self._pending += data
        if len(self._pending) >= _FIRST_PART_BYTES << len(self._parts) // _PARTS_PER_DOUBLING:
            self._send_part()
        return len(data)

    def _send_part(self) -> None:
        if "UploadId" not in self._address:
            started = self._client.create_multipart_upload(**self._address)
            self._address["UploadId"] = started["UploadId"]
        number = len(self._parts) + 1
        sent = self._client.upload_part(**self._address, PartNumber=number, **_body(self._pending))
        self._parts.append({"PartNumber": number, "ETag": sent["ETag"]})
        self._pending = bytearray()

    def finish(self) -> None:
        if not self._parts:
            self._client.put_object(**self._address, **_body(bytes(self._pending)))
            return
        if self._pending:
            self._send_part()
        parts = {"Parts": self._parts}
        self._client.complete_multipart_upload(**self._address, MultipartUpload=parts)

    def abort(self) -> None:
        if "UploadId" in self._address:
            self._client.abort_multipart_upload(**self._address)


class Store(ObjectStore):
    def __init__(self) -> None:
        config = botocore.config.Config(
            retries={"mode": "standard"}, max_pool_connections=2 * PARALLEL_REQUESTS
        )
        self._client = boto3.Session().client("s3", config=config)
        if _suit_other_providers(self._client):
            self._client = boto3.Session().client("s3", config=config)

    @contextlib.contextmanager
    def errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except botocore.exceptions.ClientError as error:
            if error.response.get("Error", {}).get("Code") == "NoSuchBucket":
                raise RecordmillError(
                    f"{path}: there is no such bucket. Check its name."
                ) from error
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            raise failure(path, status, error) from error
        except botocore.exceptions.BotoCoreError as error:
            raise failure(path, None, error) from error

    def head(self, path: str) -> tuple[FileInfo, str]:
        found = self._client.head_object(**_address(path))
        return _info(path, found["ContentLength"], found), found["ETag"]

    def fetch(self, path: str, version: str, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            span = f"bytes={start}-{stop - 1}"
            found = self._client.get_object(**_address(path), Range=span, IfMatch=version)
            return cast(bytes, found["Body"].read())

        # The client retries a request, but not a body that breaks off.
        broken = (botocore.exceptions.HTTPClientError, botocore.exceptions.IncompleteReadError)
        for _ in range(_READ_ATTEMPTS - 1):
            with contextlib.suppress(*broken):
                return attempt()
        return attempt()

    def key_value_spec(self, folder: str) -> dict[str, Any]:
        (bucket, prefix), meta = folder_prefix(folder), self._client.meta
        spec = {"driver": "s3", "bucket": bucket, "path": prefix}
        if not _is_amazons(self._client):
            spec |= {"endpoint": meta.endpoint_url, "aws_region": meta.region_name or "us-east-1"}
        return spec

    def copy(self, source: str, target: str) -> None:
        # The managed copy, since a single request stops at 5 GB.
        self._client.copy(_address(source), **_address(target))

    def delete(self, path: str) -> None:
        self._client.delete_object(**_address(path))

    def list(self, folder: str, *, recursive: bool) -> Iterator[FileInfo]:
        bucket, prefix = folder_prefix(folder)
        request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        with self.errors(folder):
            for page in self._client.get_paginator("list_objects_v2").paginate(**request):
                for entry in page.get("Contents", ()):
                    if not entry["Key"].endswith("/"):
                        yield _info(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry)

    @contextlib.contextmanager
    def create(self, path: str, *, durable: bool) -> Iterator[IO[bytes]]:
        upload = _Upload(self._client, path)
        with self.errors(path):
            try:
                yield cast(IO[bytes], upload)
                upload.finish()
            except BaseException:
                with contextlib.suppress(Exception):
                    upload.abort()
                raise

    def create_if_absent(self, path: str, data: bytes) -> bool:
        request = _address(path) | _body(data)
        with self.errors(path):
            try:
                self._client.put_object(**request, IfNoneMatch="*")
            except botocore.exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.NOT_IMPLEMENTED):
                    raise
                # Not every provider has conditional writes.
                if status == HTTPStatus.PRECONDITION_FAILED or self.stat(path):
                    return False
                self._client.put_object(**request)
        return True

    def remove_tree(self, folder: str) -> None:
        super().remove_tree(folder)
        # A killed worker's parts are invisible but billed. Listing them is a permission of its own.
        bucket, prefix = folder_prefix(folder)
        with self.errors(folder), contextlib.suppress(botocore.exceptions.ClientError):
            pages = self._client.get_paginator("list_multipart_uploads")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix):
                for upload in page.get("Uploads", ()):
                    self._client.abort_multipart_upload(
                        Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
