"""A client of Ray's Jobs REST API.

Ray 2.61's own client waits for ever on a silent address, and lets RAY_ADDRESS overrule the address that it is given.
"""

import asyncio
import hashlib
import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import requests

from distrain.errors import InputError, RunFailed

CONNECT_SECONDS, ANSWER_SECONDS = 5.0, 120.0
_WHERE = "set RAY_AUTH_TOKEN, or put it in ~/.ray/auth_token or in a file that RAY_AUTH_TOKEN_PATH names"


class Unreachable(RunFailed):
    """There was no answer, or only a gateway's. Asking again may help."""


def _token() -> str:
    """From the places that Ray reads, in Ray's order."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return ""
    token, named = os.environ.get("RAY_AUTH_TOKEN", "").strip(), os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named or Path.home() / ".ray" / "auth_token")
    if not token and (named or file.exists()):
        try:
            token = file.read_text(errors="replace").strip()
        except OSError as error:
            raise InputError(f"cannot read Ray's auth token from {file}: {error.strerror}") from None
    if not (token.isascii() and token.isprintable()):  # the HTTP library's complaint would quote it
        raise InputError(f"Ray's auth token must be one line of ASCII; {_WHERE}")
    return token


def _url(address: str) -> str:
    if "@" in address:
        raise InputError(f"--address: it must not hold a user or a password; for Ray's auth token, {_WHERE}")
    url = address.rstrip("/") if "://" in address else f"http://{address.rstrip('/')}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and (parts.port or url.startswith(address.rstrip("/"))):
            return url
    except ValueError:
        pass
    raise InputError(f"--address: expected the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {address}")


class Dashboard:
    def __init__(self, address: str) -> None:
        self.url, token = _url(address), _token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def check(self) -> None:
        """That it answers, takes the token, and runs a Ray that this distrain works with."""
        try:
            answer = self._ask("GET", "version", CONNECT_SECONDS, tolerated=404)
            theirs = str(answer.json()["ray_version"])
        except Unreachable as error:
            fix = "give the address of the head's dashboard (port 8265), and check that any tunnel to it is open"
            raise InputError(f"{error}; {fix}") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.url} answers, but is not Ray's dashboard, which is usually on port 8265") from None
        if theirs.split(".")[:2] != (own := metadata.version("ray")).split(".")[:2]:
            raise InputError(
                f"{self.url} runs Ray {theirs}, and this distrain needs {own}; install that on the cluster"
            )

    def upload(self, archive: bytes) -> str:
        """Returns its URI."""
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}.zip"
        # Asking for a package also keeps Ray from dropping it before the job starts.
        if self._ask("GET", f"packages/gcs/{name}", tolerated=404).status_code == 404:
            self._ask("PUT", f"packages/gcs/{name}", data=archive)
        return f"gcs://{name}"

    def start(self, job: str, command: str, runtime_env: dict[str, Any]) -> None:
        self._ask("POST", "jobs/", json={"submission_id": job, "entrypoint": command, "runtime_env": runtime_env})

    def details(self, job: str) -> dict[str, Any]:
        return dict(self._ask("GET", f"jobs/{job}", 30).json())

    def tail(self, job: str, take: Callable[[str], None]) -> None:
        """Hands over the job's log from its start. Returns when the job has ended, or the line was closed."""
        try:
            asyncio.run(self._tail(job, take))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"lost the connection to {self.url} ({type(error).__name__})") from None

    async def _tail(self, job: str, take: Callable[[str], None]) -> None:
        patience = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, total=ANSWER_SECONDS)  # for the handshake
        async with (
            aiohttp.ClientSession(headers=self._headers, timeout=patience) as session,
            session.ws_connect(f"{self.url}/api/jobs/{job}/logs/tail", max_msg_size=0) as line,
        ):
            while True:
                # Ray's dashboard answers no ping while it sends, so silence is all that shows a dead line.
                try:
                    message = await line.receive(ANSWER_SECONDS)
                except TimeoutError:
                    return
                if message.type != aiohttp.WSMsgType.TEXT:
                    return
                take(message.data)

    def log(self, job: str) -> str:
        return str(self._ask("GET", f"jobs/{job}/logs").json()["logs"])

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Given as `auth`, or requests would put a password from ~/.netrc in the token's place."""
        request.headers.update(self._headers)
        return request

    def _ask(
        self, method: str, path: str, seconds: float = ANSWER_SECONDS, tolerated: int = 200, **body: Any
    ) -> requests.Response:
        # requests holds the sending of a body to the first of the two limits.
        limits = (seconds if body else CONNECT_SECONDS, seconds)
        try:
            answer = requests.request(method, f"{self.url}/api/{path}", auth=self._sign, timeout=limits, **body)
        except requests.RequestException as error:
            raise Unreachable(f"cannot reach Ray at {self.url} ({_cause(error)})") from None
        if answer.status_code in (200, tolerated):
            return answer
        if answer.status_code in (401, 403):
            raise InputError(f"{self.url} {self._refusal(answer.status_code)}")
        kind = Unreachable if answer.status_code in (502, 503, 504) else RunFailed
        raise kind(f"{self.url} answered {answer.status_code}: {answer.text.strip().rpartition(chr(10))[2][:500]}")

    def _refusal(self, status: int) -> str:
        if status == 401 and self._headers:
            return "takes no auth token, and one was sent; if it is the right cluster, set RAY_AUTH_MODE=disabled"
        problem = "refused the auth token" if self._headers else "needs an auth token"
        return f"{problem}; `ray get-auth-token` on the head prints it: {_WHERE}"


def _cause(error: BaseException) -> str:
    if isinstance(error, requests.Timeout):
        return "no answer"
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or "it does not speak HTTP")
