"""What a run records of each data set, and whether the data is still that.

A fingerprint is text of two parts. The first is the source's own digest, of the size and whatever else decides the
order, and it must never change. The second is JSON that stands for the content. A run may have stored only the first.
"""

import json
from typing import Any

from distrain.data.loading.content import changed_rows


def join(digest: str, revision: int, content: dict[str, Any]) -> str:
    return f"{digest} {json.dumps({'revision': revision, **content}, separators=(',', ':'))}"


def change_in(stored: str, present: str) -> str | None:
    """How the data differs from what it was, with any remedy. None if training may go on with it."""
    (old_digest, old), (digest, new) = _parts(stored), _parts(present)
    if old_digest != digest:
        return "its size or its content has changed"
    if not old or new["revision"] > old["revision"]:
        return None
    if old.get("bytes") != new.get("bytes"):
        change = "the content of its files has changed"
    elif rows := changed_rows(old.get("rows"), new.get("rows")):
        change = f"{rows} has changed"
    else:
        return None
    return f"{change}. If you mended the data or its code, and want to go on, add data.revision={old['revision'] + 1}"


def to_keep(stored: str, present: str) -> str:
    """The fingerprint for a run to record: mostly the stored one, or changes too small to see could add up."""
    old, new = _parts(stored)[1], _parts(present)[1]
    return present if not old or new["revision"] > old["revision"] else stored


def _parts(fingerprint: str) -> tuple[str, dict[str, Any]]:
    digest, _, content = fingerprint.partition(" ")
    return digest, json.loads(content or "{}")
