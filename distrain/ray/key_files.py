"""Tells the files that hold keys and passwords. The rules are narrow, as a file of data must not be taken for one."""

import contextlib
import os
import re
from pathlib import Path

_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)\w*|.*\.(pem|ppk|p12|pfx|jks|keytab|env)|\.env\..*|\.envrc"
    r"|[._]netrc|\.pgpass|\.pypirc|\.npmrc|\.s3cfg|\.git-credentials|kubeconfig|rclone\.conf"
    r"|(kaggle|token|client_secret.*|service[-_]?account.*)\.json|.*_accesskeys\.csv"
    r"|(.*[-_.])?(credentials|secrets?)\.(json|ya?ml|toml|ini)|credentials"
    r"|\.?((hf|wandb|auth|access|api)[-_]?)(token|key)(\.txt)?|\.?token",
    re.IGNORECASE,
)
_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kaggle", ".kube", ".docker", "gcloud"}
_PRIVATE_KEY = re.compile(rb'(\A\s*|"private_key":\s*")-----BEGIN [A-Z ]*PRIVATE KEY')
_LARGEST = 20_000


def is_key_file(file: str) -> bool:
    """By its name or its folder, or those of what it links to, or else by its content."""
    for path in (Path(file), Path(file).resolve()):
        if _NAME.fullmatch(path.name) or path.parent.name in _FOLDERS:
            return True
    with contextlib.suppress(OSError):
        return os.path.getsize(file) <= _LARGEST and bool(_PRIVATE_KEY.search(Path(file).read_bytes()))
    return False
