"""What counts as a secret in a config, and how it is kept out of all that is shown or passed on.

An argument is a secret by its name (`api_key`), or holds one by its value (a URL with a password). Messages may quote
one anywhere, so each process remembers the secrets of the configs that it has met, and masks them in any text.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
WITHHELD = "<secret-withheld>"  # stands for a secret in a stored config that others can read

# The last word of a name says what the value is: `secret_dim` is a size, and `client_secret` a secret.
_ALWAYS = re.compile(
    r"\w*(password|passwd|passphrase|secret|credential)s?|pwd|creds|auth|authorization|bearer|cookies?|jwt|webhook"
)
# A `key` or a `token` may as well be a column or a piece of a vocabulary. The word before it often tells.
_OF_A_SERVICE = (
    "api|access|secret|private|auth|oauth|bearer|refresh|security|license|licence|encryption|signing|ssh|sas"
    "|subscription|bot|hf|hub|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|aws|azure|gcp|github|gitlab"
    "|kaggle|slack|telegram|discord"
)
_CREDENTIAL = re.compile(
    rf"(.* )?(({_OF_A_SERVICE}) ?(keys?|tokens?)|(db|database|smtp|ftp|proxy|redis|ssh|user|admin) ?(pass|pw)"
    r"|access key id|webhook url)|token"
)
_OF_THE_DATA = re.compile(
    r"(.* )?(pad|padding|bos|eos|eot|sos|unk|unknown|oov|sep|cls|class|mask|start|end|stop|blank|special|placeholder"
    r"|label|target|input|output|text|image|feature|column|metric|sort|group|cache|split|state|dict) (key|token)"
)
_VOCABULARY_PIECE = re.compile(r"<.*>|\[.*\]")
_RANDOM_STRETCH = re.compile(r"(?=[a-zA-Z]*\d[a-zA-Z]*\d)[a-zA-Z\d]{10}|(?=[a-z]*[A-Z])(?=[A-Z]*[a-z])[a-zA-Z\d]{24}")

# In each of these, the group is the secret.
_IN_ANY_TEXT = [
    # A password may itself hold a / or an @. It is told from a port by not being a number, and a bucket has no port.
    re.compile(r"://([^\s:/\[]*:(?!\d+[/?])\S*)@"),
    re.compile(r"\b(?:s3|gc?s)://([^\s:/]*:\S*)@"),
    re.compile(r"\bhttps?://([^\s:/?]+)@"),
    # A signed URL's other parameters, such as its expiry, are renewed along with the signature.
    re.compile(r"""://[^\s?]*\?((?:[^\s'"]*&)?(?:[\w-]*signature|sig)=[^\s'"]*)""", re.IGNORECASE),
    re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"\b(?:Bearer|Basic) ((?=\S*[\d=])[\w.~+/=-]{12,})"),
    re.compile(r"(?<![\w/-])(hf_[a-zA-Z\d]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|github_pat_\w+|xox[abp]-[\w-]{20,})"),
    re.compile(r"\b(AKIA[A-Z\d]{16}|AIza[\w-]{35})\b"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----)", re.DOTALL),
]
_IN_A_QUERY = re.compile(r"""[?&]([\w.-]+)=([^\s&#'"]+)""")
# As in a connection string. In a message this would also match the lines of code that a traceback quotes.
_IN_A_VALUE = re.compile(r"""(?:^|[\s;?&])([\w.-]+)=('[^']*'|"[^"]*"|[^\s;&]+)""")

_SHORTEST = 4  # a shorter secret cannot be told from the rest of a message
_PLACEHOLDERS = {"secret", "password", "token", "none", "null", "test"}  # masking such a word would give it away
_known: set[str] = set()


def words_of(name: str) -> list[str]:
    """`x-api-key`, `X_API_KEY` and `xApiKey` have the same ones."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=1024)
def _names_secret(name: str) -> bool:
    words = words_of(name)
    return bool(words and (_ALWAYS.fullmatch(words[-1]) or _CREDENTIAL.fullmatch(" ".join(words))))


def is_secret(name: str, value: Any) -> bool:
    """Whether the whole of an argument is one."""
    phrase = " ".join(words_of(name.rpartition(".")[2]))
    if type(value) is int:
        return _names_secret(phrase) and not phrase.endswith(("token", "tokens"))  # or it is an id, or a count
    if not isinstance(value, str) or not value:
        return False
    if value == WITHHELD:
        return True
    if phrase.endswith(("token", "tokens")) and _VOCABULARY_PIECE.fullmatch(value):
        return False
    if _names_secret(phrase):
        return True
    if _OF_THE_DATA.fullmatch(phrase) or " " in value:
        return False
    if phrase.endswith("token"):
        return len(value) >= 8 and not _VOCABULARY_PIECE.search(value)
    return phrase.endswith("key") and len(value) >= 16 and bool(_RANDOM_STRETCH.search(value))


def _replace_within(text: str, assignment: re.Pattern[str], change: Callable[[str], str]) -> str:
    def replaced(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        return match.string[match.start() : start] + change(match.string[start:end]) + match.string[end : match.end()]

    if len(text) < 16 and "=" not in text and "@" not in text:  # an argument may be a whole vocabulary
        return text
    for pattern in _IN_ANY_TEXT:
        text = pattern.sub(replaced, text)
    return assignment.sub(lambda match: replaced(match) if is_secret(match[1], match[2]) else match[0], text)


def _replace_secrets(value: Any, change: Callable[[str], str], name: str, in_arguments: bool) -> Any:
    """Outside arguments names do not count: there they are distrain's own, or label a set or an optimizer."""
    if isinstance(value, Mapping):
        is_all_secret = in_arguments and _names_secret(name.rpartition(".")[2]) and "use" not in value
        in_arguments = in_arguments or "use" in value or name == "tune"
        return {
            key: _replace_secrets(item, change, name if is_all_secret else str(key), in_arguments)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return [_replace_secrets(item, change, name, in_arguments) for item in value]
    if in_arguments and is_secret(name, value):
        return change(str(value))
    if not isinstance(value, str):
        return value
    return _replace_within(value.replace(WITHHELD, MASK), _IN_A_VALUE, change)


def redacted(values: Any, *, arguments: bool = False, mask: str = MASK) -> Any:
    """A config's plain values with each secret masked. With `arguments`, the values are arguments or dotted keys."""
    return _replace_secrets(values, lambda _: mask, "", arguments)


def secrets_in(values: Any, *, arguments: bool = False) -> list[str]:
    found: list[str] = []

    def collect(secret: str) -> str:
        found.append(secret)
        return MASK

    _replace_secrets(values, collect, "", arguments)
    return found


def _spellings(secret: str) -> Iterator[str]:
    """A message may quote a secret escaped, or only the part after `Bearer` or `user:`."""
    for part in (secret, secret.strip("'\""), secret.rpartition(" ")[2], secret.partition(":")[2]):
        yield from (part, unquote(part), repr(part)[1:-1], json.dumps(part)[1:-1])
        yield from (quote(part, safe="", errors="replace"), quote_plus(part, errors="replace"))


def register(values: Any, *, arguments: bool = False) -> None:
    """From now on, `redact` masks the secrets among these values."""
    for secret in set(secrets_in(values, arguments=arguments)) - {WITHHELD}:
        _known.update(each for each in _spellings(secret) if len(each) >= _SHORTEST and each not in _PLACEHOLDERS)


def redact(text: str) -> str:
    """A message without the secrets that this process knows of, and without any in URLs."""
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= 8:
            text = text.replace(secret, MASK)
        else:  # it may well be a part of some word
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return _replace_within(text, _IN_A_QUERY, lambda _: MASK)


def redact_exception(error: BaseException | None) -> None:
    """In place, and along its causes, for an exception that Python itself will print."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(redact(each) if type(each) is str else each for each in error.args)
        for name in ("filename", "strerror") if isinstance(error, OSError) else ():
            if isinstance(text := getattr(error, name), str):
                setattr(error, name, redact(text))
        error = error.__cause__ or error.__context__
