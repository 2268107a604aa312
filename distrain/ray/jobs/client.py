"""Ray's client for jobs, with time limits and with errors that say what to do.

It leans on two private parts of Ray 2.61, `_do_request` and `_server_ray_version`.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import ray
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from distrain.errors import InputError, RunFailed

CONNECT_SECONDS, ANSWER_SECONDS = 5.0, 120.0
_TOKEN_PLACES = "set RAY_AUTH_TOKEN, or put it in ~/.ray/auth_token or in a file that RAY_AUTH_TOKEN_PATH names"
_BAD_TOKEN = f"Ray's auth token must be one line of ASCII; {_TOKEN_PLACES}"


class Unreachable(RunFailed):
    """There was no answer, or only a gateway's. Asking again may help."""


def dashboard_url(address: str) -> str:
    """`address` is a URL, or HOST:PORT."""
    if "@" in address:
        raise InputError(f"--address: it must not hold a user or a password; for Ray's auth token, {_TOKEN_PLACES}")
    has_scheme = "://" in address
    url = address.rstrip("/") if has_scheme else f"http://{address.rstrip('/')}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and (parts.port or has_scheme):
            return url
    raise InputError(f"--address: expected the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {address}")


def connect(url: str) -> "JobClient":
    """A client of a dashboard that answers, takes the token, and runs a Ray that this distrain works with."""
    os.environ["RAY_API_SERVER_ADDRESS"] = url  # Ray lets this variable, or else RAY_ADDRESS, overrule the argument
    logging.disable(logging.INFO)  # Ray tells of each upload and each closed line
    try:
        try:
            return JobClient(url)
        except AuthenticationError:  # Ray found no token
            if file := os.environ.get("RAY_AUTH_TOKEN_PATH"):
                raise InputError(f"cannot read Ray's auth token from {file}: it does not open, or is empty") from None
            return JobClient(url, headers={"Authorization": ""})  # the cluster may need none
    except Unreachable as error:
        fix = "give the address of the head's dashboard (port 8265), and check that any tunnel to it is open"
        raise InputError(f"{error}; {fix}") from None
    except UnicodeError:
        raise InputError(_BAD_TOKEN) from None
    except (RuntimeError, ValueError, KeyError, TypeError):
        raise InputError(f"{url} answers, but is not Ray's dashboard, which is usually on port 8265") from None


class JobClient(JobSubmissionClient):
    """Ray 2.61's own waits for ever on a silent address, and accepts a cluster of any release."""

    def __init__(self, url: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(url, headers=headers)
        theirs, own = str(self._server_ray_version), ray.__version__
        if theirs.split(".")[:2] != own.split(".")[:2]:
            raise InputError(f"{url} runs Ray {theirs}, and this distrain needs {own}; install that on the cluster")

    def tail(self, job: str, take: Callable[[str], None]) -> None:
        """Hands over the job's log from its start. Returns when the job has ended, or the line is closed or silent."""

        async def read() -> None:
            # Ray's dashboard answers no ping while it sends, so silence is all that shows a dead line.
            with contextlib.suppress(StopAsyncIteration, TimeoutError):
                parts = self.tail_job_logs(job)
                while True:
                    take(await asyncio.wait_for(anext(parts), ANSWER_SECONDS))

        try:
            asyncio.run(read())
        except (aiohttp.ClientError, RuntimeError) as error:
            raise Unreachable(f"lost the connection to {self.get_address()} ({type(error).__name__})") from None

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        # requests holds the sending of a body to the first of the two limits.
        to_connect = CONNECT_SECONDS if method == "GET" else ANSWER_SECONDS
        to_answer = CONNECT_SECONDS if endpoint == "/api/version" else ANSWER_SECONDS
        options["timeout"] = (to_connect, to_answer)
        options["auth"] = lambda request: request  # or requests puts a password from ~/.netrc in the token's place
        options["hooks"] = {"response": self._check_status}
        try:
            return super()._do_request(method, endpoint, **options)
        except requests.exceptions.InvalidHeader:  # its message would quote the token
            raise InputError(_BAD_TOKEN) from None
        except requests.RequestException as error:
            raise Unreachable(f"cannot reach Ray at {self.get_address()} ({_cause(error)})") from None

    def _check_status(self, answer: requests.Response, **_: Any) -> None:
        url, status = self.get_address(), answer.status_code
        sent_token = bool(answer.request.headers.get("Authorization"))
        may_be_missing = answer.request.method == "GET" and "/api/jobs/" not in answer.url  # a package, or the version
        if answer.ok or (status == 404 and may_be_missing):
            return
        if status == 401 and sent_token:
            fix = "if it is the right cluster, set RAY_AUTH_MODE=disabled"
            raise InputError(f"{url} takes no auth token, and one was sent; {fix}")
        if status in (401, 403):
            problem = "refused the auth token" if sent_token else "needs an auth token"
            raise InputError(f"{url} {problem}; `ray get-auth-token` on the head prints it: {_TOKEN_PLACES}")
        kind = Unreachable if status in (502, 503, 504) else RunFailed
        last_line = answer.text.strip().rpartition("\n")[2]
        raise kind(f"{url} answered {status}: {last_line[:500]}")


def _cause(error: BaseException) -> str:
    if isinstance(error, requests.Timeout):
        return "no answer"
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or "it does not speak HTTP")
