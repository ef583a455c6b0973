"""gs:// paths, with Google's application default credentials."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any, cast

import google.api_core.exceptions
import google.auth.exceptions
import google.cloud.storage.exceptions
import requests
from google.cloud.storage.retry import DEFAULT_RETRY

from recordmill.errors import RecordmillError
from recordmill.storage.base import FileInfo
from recordmill.storage.objects import ObjectStore, bucket_and_key, failure, folder_prefix

_UPLOAD_CHUNK_BYTES = 16 << 20


def _info(blob: Any) -> FileInfo:
    modified_ms = round(blob.updated.timestamp() * 1000)
    path = f"gs://{blob.bucket.name}/{blob.name}"
    return FileInfo(path, blob.size, modified_ms * 10**6, blob.generation or 0)


class Store(ObjectStore):
    def __init__(self) -> None:
        with self.errors("gs://"):
            # Objects need no project, and without this the client insists on finding one.
            self._client = google.cloud.storage.Client(project=None)

    def key_value_spec(self, folder: str) -> dict[str, Any]:
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        if emulator:
            os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", emulator)
            # Else it would ask Google for a token.
            os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")
        bucket, prefix = folder_prefix(folder)
        return {"driver": "gcs", "bucket": bucket, "path": prefix}

    def _blob(self, path: str) -> Any:
        bucket, key = bucket_and_key(path)
        return self._client.bucket(bucket).blob(key)

    @contextlib.contextmanager
    def errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except google.api_core.exceptions.GoogleAPICallError as error:
            raise failure(path, error.code, error) from error
        except (
            google.api_core.exceptions.GoogleAPIError,
            google.auth.exceptions.GoogleAuthError,
            google.cloud.storage.exceptions.InvalidResponse,
            google.cloud.storage.exceptions.DataCorruption,
            requests.RequestException,
        ) as error:
            raise failure(path, None, error) from error

    def head(self, path: str) -> tuple[FileInfo, str]:
        blob = self._blob(path)
        blob.reload()
        return _info(blob), str(blob.generation)

    def fetch(self, path: str, version: str, start: int, stop: int) -> bytes:
        # Raw, or an object marked as gzip-encoded would come inflated and whole.
        data = self._blob(path).download_as_bytes(
            start=start,
            end=stop - 1,
            raw_download=True,
            checksum=None,
            if_generation_match=int(version),
        )
        return cast(bytes, data)

    def copy(self, source: str, target: str) -> None:
        original, copy = self._blob(source), self._blob(target)
        # The client retries a rewrite only if asked. That is safe, as staged files never change.
        token, _, _ = copy.rewrite(original, retry=DEFAULT_RETRY)
        while token:
            token, _, _ = copy.rewrite(original, token, retry=DEFAULT_RETRY)

    def delete(self, path: str) -> None:
        self._blob(path).delete()

    def list(self, folder: str, *, recursive: bool) -> Iterator[FileInfo]:
        bucket, prefix = folder_prefix(folder)
        delimiter = None if recursive else "/"
        try:
            with self.errors(folder):
                blobs = self._client.list_blobs(bucket, prefix=prefix, delimiter=delimiter)
                yield from (_info(blob) for blob in blobs if not blob.name.endswith("/"))
        except FileNotFoundError as error:
            raise RecordmillError(f"{folder}: there is no such bucket. Check its name.") from error

    @contextlib.contextmanager
    def create(self, path: str, *, durable: bool) -> Iterator[IO[bytes]]:
        # On an exception the writer cancels its upload.
        options = {"chunk_size": _UPLOAD_CHUNK_BYTES, "ignore_flush": True}
        with self.errors(path), self._blob(path).open("wb", **options) as file:
            yield file

    def create_if_absent(self, path: str, data: bytes) -> bool:
        with self.errors(path):
            try:
                self._blob(path).upload_from_string(data, if_generation_match=0)
            except google.api_core.exceptions.PreconditionFailed:
                return False
        return True
