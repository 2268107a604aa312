"""`distrain submit`: starts a job, and follows it to its end."""

import os
import re
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from distrain.config import text
from distrain.console.formatting import counted, duration, printable
from distrain.errors import InputError, Interrupted, RunFailed
from distrain.ray.jobs.bundle import bundle
from distrain.ray.jobs.dashboard import Dashboard, Unreachable
from distrain.ray.upload.files import remedy
from distrain.redaction import redact, register

STOP_SECONDS = 600  # for a stopped job to finish its step and save; Ray would kill it after 3
RECONNECT_SECONDS = 300.0
ERROR_LENGTH = 4000  # a failed job's error is within this many characters of its log's end
_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_FRAME = re.compile(r'(Traceback \(most recent call last\):)?\n  File ".*(\n    .*)*')  # these would bury pip's words


def submit(
    target: str, overrides: Sequence[str], address: str, requirements: str | None, env: Sequence[str], detach: bool
) -> int:
    """Returns the job's exit status."""
    variables = dict(map(_variable, env))
    register(variables, arguments=True)
    runtime_env: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), **variables}}
    if requirements and (packages := _requirements(requirements)):
        runtime_env["pip"] = {"packages": packages, "pip_check": False}
    dashboard, work = Dashboard(address), bundle(target, overrides)
    dashboard.check()
    for note in work.notes:
        _log(note)
    _log(f"Sending distrain and {counted(len(work.files), 'file')} ({len(work.archive) / 1e6:.1f} MB)")
    name = re.sub(r"[^\w-]+", "-", work.dir.partition("?")[0].rstrip("/").rpartition("/")[2], flags=re.ASCII)
    job = f"distrain-{name[:40]}-{secrets.token_hex(3)}"
    dashboard.start(job, work.command, runtime_env | {"working_dir": dashboard.upload(work.archive)})
    where = f"--address {shlex.quote(dashboard.url)} {job}"
    commands = f"\n  follow it: ray job logs --follow {where}\n  stop it:   ray job stop {where}"
    _log(f"Submitted {job}, which writes to {work.dir} on the cluster{commands}")
    if detach:
        return 0
    log = _Log()
    try:
        details = _follow(dashboard, job, log)
    except KeyboardInterrupt:
        _log(f"The job goes on without this command.{commands}")
        raise Interrupted() from None
    except Unreachable as error:
        raise RunFailed(f"{error}, for {duration(RECONNECT_SECONDS)} now. The job may well go on.{commands}") from None
    if details["status"] == "FAILED" and (advice := remedy(log.end, work.unsent)) and advice not in log.end:
        _log(advice)
    return _status(details, variables)


def _log(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _variable(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise InputError("--env: expected NAME, which passes on its value here, or NAME=VALUE")
    if not equals and name not in os.environ:
        raise InputError(f"--env: {name} is not set here; export it, or write {name}=VALUE")
    return name, value if equals else os.environ[name]


def _requirements(file: str) -> list[str]:
    try:
        content = text.decode(Path(file).read_bytes())
    except OSError as error:
        raise InputError(f"--requirements: cannot read {file}: {error.strerror}") from None
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in re.sub(r"\\\r?\n", " ", content).splitlines()]
    for line in lines:
        if re.match(r"\.|-[rce]|--(requirement|constraint|editable)\b", line):
            raise InputError(f"{file}: the cluster has no `{line}`; list the packages themselves in this one file")
    return [line for line in lines if line]


class _Log:
    """Ray sends a log from its start at each connection. This prints each part of it once."""

    def __init__(self) -> None:
        self._printed = self._received = 0
        self.end = ""

    def rewind(self) -> None:
        self._received = 0

    def take(self, part: str) -> None:
        new = part[max(self._printed - self._received, 0) :]
        print(printable(new), end="", flush=True)
        self.end = (self.end + new)[-ERROR_LENGTH:]
        self._received += len(part)
        self._printed = max(self._printed, self._received)


def _follow(dashboard: Dashboard, job: str, log: _Log) -> dict[str, Any]:
    """Outlasts a tunnel that drops and a laptop that sleeps. Returns the job's last details."""
    lost_at = None
    while True:
        try:
            details, lost_at = dashboard.details(job), None
            log.rewind()
            if details["status"] in _ENDED:
                log.take(dashboard.log(job) if details.get("driver_agent_http_address") else "")
                return details
            dashboard.tail(job, log.take)
        except Unreachable as error:
            if lost_at is None:
                lost_at = time.monotonic()
                _log(f"{error}; trying again")
            if time.monotonic() - lost_at > RECONNECT_SECONDS:
                raise
        time.sleep(2 if lost_at else 0.2)


def _status(details: Mapping[str, Any], variables: Mapping[str, str]) -> int:
    code = details.get("driver_exit_code")
    if details["status"] == "SUCCEEDED":
        return 0
    if details["status"] == "STOPPED":
        _log("The job was stopped. Submit it again to go on from its last checkpoint.")
        return 128 + signal.SIGTERM
    if code is None:  # it never ran, or its host died. Ray's account may quote the job's environment
        message = _FRAME.sub("", redact(str(details.get("message")).strip()))
        for value in sorted((value for value in variables.values() if len(value) >= 6), key=len, reverse=True):
            message = message.replace(value, "***")
        raise RunFailed(f"Ray could not run the job: {message[-3000:]}")
    if code == 127:
        raise InputError("the head has no `python` on its PATH; activate the environment before `ray start`")
    if code < 0:
        _log(f"The job was killed by signal {-code}. Submit it again to go on from its last checkpoint.")
    return int(code if code > 0 else 128 - code)
