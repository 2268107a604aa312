"""One writer for a folder.

A holder is a numbered file that is renewed every few seconds. Taking over means creating the next number, which
on a file system only one process can do. An object store has no such guarantee, so there this is best effort.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from distrain import layout
from distrain.errors import HostError, InputError
from distrain.outages import without_waiting
from distrain.runs.metadata import read_marker
from distrain.storage import Location, drafted_name

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 30.0


def _process_table() -> str:
    """A name for this host, boot and PID namespace. Processes that agree on it can look each other up by id."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start_time(pid: int) -> str | None:
    """What tells a living process from a later one with the same id: its start, in ticks since boot. None if dead.

    psutil 7's `create_time` moves whenever the system clock is set, which would make a living holder look dead.
    """
    if not os.path.exists("/proc/self/stat"):
        return "" if psutil.pid_exists(pid) else None
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    state, started = fields[0], fields[19]
    return None if state in ("Z", "X") else started


def _newest(folder: Location) -> tuple[int, dict[str, Any] | None]:
    number = max((int(name) for name in (folder / layout.LEASE).names() if name.isdecimal()), default=0)
    try:
        return number, (folder / layout.LEASE / str(number)).read_json() if number else None
    except ValueError:  # torn by a power cut
        return number, None


def _alive(holder: dict[str, Any] | None) -> bool | None:
    """Whether a lease's holder lives. None if only watching for a renewal can tell."""
    if not holder or holder.get("released"):
        return False
    if holder["table"] != _process_table():
        return None
    return _start_time(holder["pid"]) == holder["birth"]


def is_held(folder: Location) -> bool:
    _, holder = _newest(folder)
    alive = _alive(holder)
    if holder and alive is None:
        return time.time() - holder["renewed"] < EXPIRY_SECONDS
    return bool(alive)


def holds(folder: Location, token: str) -> bool:
    return (_newest(folder)[1] or {}).get("token") == token


def probe(folder: Location, token: str, who: str) -> None:
    """Check from a worker that it sees the very folder whose lease is `token`, and can write there."""
    who = f"{who} on {socket.gethostname()}"
    deadline = time.monotonic() + 5  # a network file system may remember for a while that a file was not there
    try:
        while not holds(folder, token):
            if time.monotonic() > deadline:
                fix = "put it on a file system that every host mounts at the same path, or give a URL such as s3://"
                raise HostError(f"dir: {who} does not see the driver's {folder}; {fix}")
            time.sleep(0.25)
        file = folder / layout.LEASE / f"probe-{uuid.uuid4().hex}"
        file.write(b"", durable=False)
        file.remove()
    except OSError as error:
        raise HostError(f"dir: {who} cannot use {folder}: {error}") from None


class Lease:
    """One process's right to write a run's folder.

    `lost` becomes true if another process takes over, as it may after this one was cut off from the storage.
    """

    def __init__(self, folder: Location, log: Callable[[str], None]) -> None:
        self._folder, self._log = folder, log
        self.token = uuid.uuid4().hex
        self._holder = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _start_time(os.getpid())}
        self._holder |= {"table": _process_table(), "token": self.token}
        self._number = 0
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="distrain-lease", daemon=True)
        self.lost = False

    def acquire(self) -> None:
        number, holder = _newest(self._folder)
        alive = _alive(holder)
        if holder and alive is None:
            alive = self._is_renewed(number, holder)
        if holder and alive:
            self._refuse(f"process {holder['pid']} on {holder['host']}")
        self._number = number + 1
        if not self._create():
            self._refuse("a process that has just started")
        for name in (self._folder / layout.LEASE).names():
            if name.isdecimal() and int(name) < self._number:
                (self._folder / layout.LEASE / name).remove()
        self._renewer.start()

    def release(self) -> None:
        self._done.set()
        self._renewer.join()
        if self.lost:
            return
        try:
            self._file.write_json({"released": True}, durable=False)
        except OSError:
            if self._folder.local:
                with contextlib.suppress(OSError):
                    os.truncate(self._file.path, 0)  # this takes no room on a full disk, and names no holder either

    @property
    def _file(self) -> Location:
        return self._folder / layout.LEASE / str(self._number)

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"renewed": time.time()}).encode()

    def _refuse(self, who: str) -> None:
        raise InputError(f"{self._folder} is in use by {who}; wait for it, stop it, or choose another dir")

    def _is_renewed(self, number: int, holder: dict[str, Any]) -> bool:
        """Whether another host still renews it. That host's clock is not trusted, unless the lease is an hour old."""
        age = time.time() - holder["renewed"]
        wait = 0 if age > 3600 else min(max(EXPIRY_SECONDS - age, 3 * RENEW_SECONDS), EXPIRY_SECONDS)
        if wait:
            self._log(f"{self._folder} was last held on {holder['host']}; waiting up to {wait:.0f}s for a sign of life")
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 6)
            if (now := _newest(self._folder)) != (number, holder):
                return _alive(now[1]) is not False
        return False

    def _create(self) -> bool:
        if not self._folder.local:
            self._file.write(self._content())
            return self._is_mine()
        draft = self._folder / layout.LEASE / f"draft-{self.token}"
        draft.write(self._content(), durable=False)
        try:
            os.link(draft.path, self._file.path)  # fails if it exists, and is never seen half written
        except FileExistsError:
            return False
        except OSError:  # a file system without hard links
            self._file.write(self._content(), durable=False)
        finally:
            draft.remove()
        return self._is_mine()

    def _is_mine(self) -> bool:
        number, holder = _newest(self._folder)
        return number <= self._number and (not holder or holder.get("token") == self.token)

    def _renew(self) -> None:
        while not self._done.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError), without_waiting():  # the storage may come back
                if not self._is_mine():
                    self.lost = True
                    return
                self._file.write(self._content(), durable=False)


def _is_lease_file(file: Location) -> bool:
    name = drafted_name(file.name) or file.name
    if not name.isdecimal() or name != file.name:
        return name.isdecimal() or name.startswith(("draft-", "probe-"))
    try:
        content = file.read()
    except FileNotFoundError:  # a rival has just taken over
        return True
    return not content or b'"token"' in content or b'"released"' in content


def _foreign_names(folder: Location, also_written: Iterable[str]) -> list[str]:
    """What a run would replace in a folder that holds none. A process killed at its start leaves only a lease."""
    names, leases = folder.names(), folder / layout.LEASE
    foreign = [name for name in layout.WRITTEN if name in names]
    foreign += [name for name in also_written if name in names and (folder / name).names()]
    if layout.LEASE in names and not all(_is_lease_file(leases / name) for name in leases.names()):
        foreign.append(layout.LEASE)
    return foreign


def _remove_drafts(folder: Location) -> None:
    """Remove the run's own half-written files. A draft in a user's folder, or in a run below, may be in use."""
    own = (*layout.WRITTEN, layout.LEASE, layout.OUTPUTS, layout.TRACKERS, layout.PROFILES, layout.PLOTS)
    for name in folder.names() if folder.has_drafts else ():
        if name in own or drafted_name(name):
            (folder / (drafted_name(name) or name)).remove_drafts()


def claim(folder: Location, marker: str, log: Callable[[str], None], also_written: Iterable[str] = ()) -> Lease:
    """Take the lease of a folder that `marker` shows to be of the right kind, or that has nothing to lose.

    `also_written` are the folders that this config writes into, besides those that any does.
    """
    try:
        if folder.local and folder.exists() and folder.info().is_file:
            raise InputError(f"dir: {folder} is a file; choose a folder")
        clash = _foreign_names(folder, also_written)  # first: a rival that has just started writes the marker first
        if not read_marker(folder, marker) and clash:
            kinds = {
                layout.METADATA: "a single run; use `distrain train`",
                layout.SWEEP: "a sweep; use `distrain tune`",
            }
            content = kinds.get(clash[0], f"a {clash[0]} that is not distrain's and would be overwritten; move it")
            raise InputError(f"dir: {folder} holds {content}, or choose another dir")
        lease = Lease(folder, log)
        lease.acquire()
        _remove_drafts(folder)
    except OSError as error:
        raise InputError(f"dir: cannot write to {folder}: {error}") from None
    return lease
