"""Reads the certificates and keys of TLS, for groups and for the service alike."""

import os
from pathlib import Path


def read_pem(path: str | os.PathLike[str]) -> bytes:
    content = Path(path).expanduser().read_bytes()
    if b"-----BEGIN " not in content:
        raise ValueError(f"{path} is not a PEM file")
    return content
