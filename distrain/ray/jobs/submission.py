"""`distrain submit`: starts a job, and follows it to its end."""

import os
import re
import secrets
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.job_submission import JobDetails, JobStatus

from distrain.console.formatting import counted, duration, printable
from distrain.errors import InputError, Interrupted, RunFailed
from distrain.ray.jobs.bundle import Bundle, bundle
from distrain.ray.jobs.client import JobClient, Unreachable, connect, dashboard_url
from distrain.ray.upload.files import remedy
from distrain.redaction import redact, register

STOP_SECONDS = 600  # for a stopped job to finish its step and save; Ray would kill it after 3
RECONNECT_SECONDS = 300.0
ERROR_LENGTH = 4000  # a failed job's error is within this many characters of its log's end
_FRAME = re.compile(r'(Traceback \(most recent call last\):)?\n  File ".*(\n    .*)*')  # these would bury pip's words


def submit(
    target: str, overrides: Sequence[str], address: str, requirements: str | None, env: Sequence[str], detach: bool
) -> int:
    """Returns the job's exit status."""
    variables = dict(map(_variable, env))
    register(variables, arguments=True)
    runtime_env: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), **variables}}
    if requirements and (packages := _requirements(requirements)):
        runtime_env["pip"] = packages
    url, work = dashboard_url(address), bundle(target, overrides)
    client = connect(url)

    for note in work.notes:
        _log(note)
    _log(f"Sending distrain and {counted(len(work.files), 'file')} ({len(work.archive) / 1e6:.1f} MB)")
    job = _start(client, work, runtime_env)
    where = f"--address {shlex.quote(url)} {job}"
    commands = f"\n  follow it: ray job logs --follow {where}\n  stop it:   ray job stop {where}"
    _log(f"Submitted {job}, which writes to {work.dir} on the cluster{commands}")
    if detach:
        return 0

    log = _JobLog()
    try:
        details = _follow(client, job, log)
    except KeyboardInterrupt:
        _log(f"The job goes on without this command.{commands}")
        raise Interrupted() from None
    except Unreachable as error:
        raise RunFailed(f"{error}, for {duration(RECONNECT_SECONDS)} now. The job may well go on.{commands}") from None
    advice = remedy(log.end, work.unsent) if details.status == JobStatus.FAILED else ""
    if advice and advice not in log.end:
        _log(advice)
    return _exit_status(details, variables)


def _start(client: JobClient, work: Bundle, runtime_env: dict[str, Any]) -> str:
    """Returns the job's id."""
    name = re.sub(r"[^\w-]+", "-", work.dir.partition("?")[0].rstrip("/").rpartition("/")[2], flags=re.ASCII)
    job = f"distrain-{name[:40]}-{secrets.token_hex(3)}"
    # Ray takes an archive as it is. Of a folder it would leave out what a .gitignore names, and any `venv`.
    with tempfile.NamedTemporaryFile(suffix=".zip") as archive:
        archive.write(work.archive)
        archive.flush()
        runtime_env = runtime_env | {"working_dir": archive.name}
        client.submit_job(entrypoint=work.command, submission_id=job, runtime_env=runtime_env)
    return job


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
        content = Path(file).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"--requirements: cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"--requirements: {file} is not UTF-8 text; save it as UTF-8") from None
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in re.sub(r"\\\r?\n", " ", content).splitlines()]
    for line in lines:
        if re.match(r"\.|-[rce]|--(requirement|constraint|editable)\b", line):
            raise InputError(f"{file}: the cluster has no `{line}`; list the packages themselves in this one file")
    return [line for line in lines if line]


class _JobLog:
    """A job's log as it is printed: each part once, though Ray sends it from its start at each connection."""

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


def _follow(client: JobClient, job: str, log: _JobLog) -> JobDetails:
    """Outlasts a tunnel that drops and a laptop that sleeps. Returns the job's last details."""
    lost_at = None
    while True:
        try:
            details = client.get_job_info(job)
            lost_at = None
            log.rewind()
            if details.status.is_terminal():
                if details.driver_agent_http_address:  # or it never ran, and has no log
                    log.take(client.get_job_logs(job))
                return details
            client.tail(job, log.take)
        except Unreachable as error:
            if lost_at is None:
                lost_at = time.monotonic()
                _log(f"{error}; trying again")
            if time.monotonic() - lost_at > RECONNECT_SECONDS:
                raise
        time.sleep(2 if lost_at else 0.2)


def _exit_status(details: JobDetails, variables: Mapping[str, str]) -> int:
    code = details.driver_exit_code
    if details.status == JobStatus.SUCCEEDED:
        return 0
    if details.status == JobStatus.STOPPED:
        _log("The job was stopped. Submit it again to go on from its last checkpoint.")
        return 128 + signal.SIGTERM
    if code is None:  # it never ran, or its host died. Ray's account may quote the job's environment
        message = _FRAME.sub("", redact(str(details.message).strip()))
        for value in sorted((value for value in variables.values() if len(value) >= 6), key=len, reverse=True):
            message = message.replace(value, "***")
        raise RunFailed(f"Ray could not run the job: {message[-3000:]}")
    if code == 127:
        raise InputError("the head has no `python` on its PATH; activate the environment before `ray start`")
    if code < 0:
        _log(f"The job was killed by signal {-code}. Submit it again to go on from its last checkpoint.")
        return 128 - code
    return code
