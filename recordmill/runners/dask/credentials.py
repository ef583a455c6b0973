"""The key and the certificate that all processes of a cluster of our own share, for one run."""

import datetime
import os
from typing import Any

import distributed

CERTIFICATE, KEY = "certificate.pem", "key.pem"
# Dask's own temporary certificate starts at this second, so a node whose clock is behind rejects
# it. A day also covers a clock that was set in the wrong time zone.
_VALID_BEFORE_NOW = datetime.timedelta(days=1)
_VALID_AFTER_NOW = datetime.timedelta(days=365)


def _write_private(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)


def write_credentials(folder: str) -> None:
    # Here, since a cluster that is running already needs no cryptography.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    name = x509.Name.from_rfc4514_string("CN=recordmill")
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _VALID_BEFORE_NOW,
        not_valid_after=now + _VALID_AFTER_NOW,
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_text = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    _write_private(os.path.join(folder, CERTIFICATE), certificate.public_bytes(pem))
    _write_private(os.path.join(folder, KEY), key_text)


def security_of(folder: str) -> Any:
    """Returns Dask's `Security` for the credentials in `folder`, in any role."""
    certificate, key = os.path.join(folder, CERTIFICATE), os.path.join(folder, KEY)
    files = {"tls_ca_file": certificate}
    for role in ("client", "scheduler", "worker"):
        files[f"tls_{role}_cert"] = certificate
        files[f"tls_{role}_key"] = key
    return distributed.Security(require_encryption=True, **files)
