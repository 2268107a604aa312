"""Tells the files that hold keys and passwords. The rules are narrow, as a file of data must not be taken for one."""

import contextlib
import os
import re
from pathlib import Path

_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)\w*|.*\.(ppk|p12|pfx|jks|keytab|env)|\.env\..*|\.envrc"
    r"|[._]netrc|\.pgpass|\.pypirc|\.npmrc|\.s3cfg|\.git-credentials|kubeconfig|rclone\.conf"
    r"|(kaggle|token|client_secret.*|service[-_]?account.*)\.json|.*_accesskeys\.csv"
    r"|(.*[-_.])?(credentials|secrets?)\.(json|ya?ml|toml|ini)|credentials"
    r"|\.?((hf|wandb|auth|access|api)[-_]?)(token|key)(\.txt)?|\.?token|stored_tokens",
    re.IGNORECASE,
)
_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kaggle", ".kube", ".docker", "gcloud"}
_PRIVATE_KEY = re.compile(rb'(\A\s*|"private_key":\s*")-----BEGIN [A-Z ]*PRIVATE KEY')
_LARGEST, _LARGEST_PEM = 20_000, 10**6
_PEM_SUFFIXES = {".pem", ".key", ".crt"}


def is_key_file(file: str) -> bool:
    """By its name or its folder, or those of what it links to, or else by its content."""
    for path in (Path(file), Path(file).resolve()):
        if _NAME.fullmatch(path.name) or path.parent.name in _FOLDERS:
            return True
        if path.suffix.lower() in _PEM_SUFFIXES and _is_private_pem(path):
            return True
    with contextlib.suppress(OSError):
        return os.path.getsize(file) <= _LARGEST and bool(_PRIVATE_KEY.search(Path(file).read_bytes()))
    return False


def _is_private_pem(path: Path) -> bool:
    """A key may follow certificates. Those alone are public, and a `.key` may well be an answer key."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        content = file.read(_LARGEST_PEM)
        is_unknown_pem = path.suffix.lower() == ".pem" and b"-----BEGIN CERTIFICATE" not in content
        return b"PRIVATE KEY-----" in content or is_unknown_pem
    return False
