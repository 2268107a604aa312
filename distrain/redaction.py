"""What counts as a secret in a config, and how it is kept out of all that is shown or passed on.

An argument is a secret by its name (`api_key`), or holds one by its value (a URL with a password). Messages may quote
one anywhere, so each process remembers the secrets of the configs that it has met, and masks them in any text.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
WITHHELD = "<secret-withheld>"  # stands for a secret in a stored config that others can read

# The last word of a name says what the value is: `secret_dim` is a size, and `client_secret` a secret.
_ALWAYS = re.compile(
    r"\w*(password|passwd|passphrase|passcode|pwd|secret|credential)s?|creds|auth|authorization|bearer|cookies?|jwt|webhook"
)
# A `key` or a `token` may as well be a column or a piece of a vocabulary. The word before it often tells.
_OF_A_SERVICE = (
    "api|access|secret|private|auth|oauth|bearer|refresh|security|license|licence|encryption|signing|ssh|sas"
    "|subscription|bot|hf|hub|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|aws|azure|gcp|github|gitlab"
    "|kaggle|slack|telegram|discord|gemini|groq|cohere|mistral|roboflow|minio|app|master|consumer|service"
)
_CREDENTIAL = re.compile(
    rf"(.* )?(({_OF_A_SERVICE}) ?(keys?|tokens?)|(db|database|smtp|ftp|proxy|redis|ssh|user|admin) ?(pass|pw)"
    r"|access key id|webhook url)|token"
)
_OF_THE_DATA = re.compile(
    r"(.* )?(pad|padding|bos|eos|eot|sos|unk|unknown|oov|sep|cls|class|mask|start|end|stop|blank|special|placeholder"
    r"|label|target|input|output|text|image|feature|column|metric|sort|group|cache|split|state|dict"
    r"|model|module|layer|weights|dataset|object) (key|token)s?"
)
# These mean a secret only beside a value that looks like one.
_SUGGESTIVE = {"key", "keys", "token", "tokens", "pat", "api", "sas", "login"}
# As last words, these say something about a secret, and are none.
_ABOUT = re.compile(
    "file|path|dir|env|var|name|header|url|uri|endpoint|type|mode|method|column|field|pattern|id"
    "|user|username|host|port|region|timeout"
)
_COUNTING = {"n", "num", "min", "max"}
_WORDS = re.compile(r"\D{0,15}|.{0,5}")
_FILE = re.compile(r".*\.[a-z]{2,11}")
_VOCABULARY_PIECE = re.compile(r"<.*>|\[.*\]")
_RANDOM_STRETCH = re.compile(r"(?=[a-zA-Z]*\d[a-zA-Z]*\d)[a-zA-Z\d]{10}|(?=[a-z]*[A-Z])(?=[A-Z]*[a-z])[a-zA-Z\d]{20}")

# In each of these, the group is the secret.
_IN_ANY_TEXT = [
    # A password may itself hold a / or an @. It is told from a port by not being a number, and a bucket has no port.
    re.compile(r"://([^\s:/\[]*:(?!\d+[/?])\S*)@"),
    re.compile(r"\b(?:s3|gc?s)://([^\s:/]*:\S*)@"),
    re.compile(r"\bhttps?://([^\s:/?]+)@"),
    # A signed URL's other parameters, such as its expiry, are renewed along with the signature.
    re.compile(r"""://[^\s?]*\?((?:[^\s'"]*&)?(?:[\w-]*signature|sig)=[^\s'"]*)""", re.IGNORECASE),
    re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"api\.telegram\.org/bot([\w:-]+)"),
    re.compile(r"\b(?:Bearer|Basic) ((?=\S*[\d=])[\w.~+/=-]{12,})"),
    re.compile(r"(?<![\w/-])(hf_[a-zA-Z\d]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|github_pat_\w+|xox[abp]-[\w-]{20,})"),
    re.compile(r"\b(AKIA[A-Z\d]{16}|AIza[\w-]{35})\b"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----)", re.DOTALL),
]
_IN_A_QUERY = re.compile(r"""[?&]([\w.-]+)=([^\s&#'"]+)""")
# As in a connection string. In a message this would also match the lines of code that a traceback quotes.
_IN_A_VALUE = re.compile(r"""(?:^|[\s;?&])([\w.-]+)=('[^']*'|"[^"]*"|[^\s;&]+)""")
_IN_A_COMMAND = re.compile(r"(?:^|\s)--([\w-]+) +([^\s-]\S*)")
_IN_JSON = re.compile(r'"([\w-]+)": *"([^"]+)"')
_IN_A_HEADER = re.compile(r"^((?i:x-[\w-]+|api-key|authorization|cookie)): *(.+)$")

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
    """Whether the whole of an argument is one. Doubt has a price both ways, as a secret may change on resume."""
    words = words_of(name.rpartition(".")[2])
    phrase = " ".join(words)
    is_token = phrase.endswith(("token", "tokens"))
    if type(value) is int:
        is_count_or_id = is_token or value < 1000 or not _COUNTING.isdisjoint(words)
        return _names_secret(phrase) and not is_count_or_id
    if not isinstance(value, str) or not value:
        return False
    if value == WITHHELD:
        return True
    if is_token and (_VOCABULARY_PIECE.fullmatch(value) or len(value) < 6):  # as in `token: cls`
        return False
    if _names_secret(phrase):
        return True
    return bool(words) and not _OF_THE_DATA.fullmatch(phrase) and _looks_secret(words, value)


def _looks_secret(words: list[str], value: str) -> bool:
    """For a name that only suggests a secret, such as `acme_key` or `password_staging`."""
    if " " in value or _WORDS.fullmatch(value) or _FILE.fullmatch(value) or _ABOUT.fullmatch(words[-1]):
        return False
    if words[-1] in ("token", "pass", "pw"):
        return not _VOCABULARY_PIECE.search(value)
    beginnings = {" ".join(words[:end]) for end in range(1, len(words))} - {"token"}
    if any(map(_names_secret, beginnings)):
        return True
    return not _SUGGESTIVE.isdisjoint(words) and len(value) >= 16 and bool(_RANDOM_STRETCH.search(value))


def _replace_within(text: str, assignments: list[re.Pattern[str]], change: Callable[[str], str]) -> str:
    def replaced(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        return match.string[match.start() : start] + change(match.string[start:end]) + match.string[end : match.end()]

    if len(text) < 16 and "=" not in text and "@" not in text:  # an argument may be a whole vocabulary
        return text
    for pattern in _IN_ANY_TEXT:
        text = pattern.sub(replaced, text)
    for pattern in assignments:
        text = pattern.sub(lambda match: replaced(match) if is_secret(match[1], match[2]) else match[0], text)
    return text


def _name_in_mapping(mapping: Mapping[Any, Any], key: Any, name: str) -> str:
    """What an entry of the argument called `name` is known by."""
    outer = words_of(name.rpartition(".")[2])
    if "use" in mapping or _ABOUT.fullmatch(str(key).rpartition("_")[2]):
        return str(key)
    if outer and outer[-1] in ("key", "keys", "token", "tokens") and not _names_secret(str(key)):
        is_of_services = outer != ["token"] and _names_secret(" ".join(outer))
        return name if is_of_services else f"{key} {outer[-1]}"  # keys: {openai: ...}
    if _names_secret(" ".join(outer)):
        return name
    return str(mapping.get("name", key) if key == "value" else key)  # {name: API_KEY, value: ...}


def _name_in_list(items: Sequence[Any], index: int, name: str) -> str:
    """An item may be named by the one before it: after an option, or in a pair such as a header."""
    before, item = items[index - 1] if index else None, items[index]
    if not isinstance(before, str) or not isinstance(item, str):
        return name
    is_named = before.startswith("--") or (len(items) == 2 and not _WORDS.fullmatch(item))
    return before if is_named and not item.startswith("--") and is_secret(before, item) else name


def _replace_secrets(value: Any, change: Callable[[str], str], name: str, in_arguments: bool) -> Any:
    """Outside arguments names do not count: there they are distrain's own, or label a set or an optimizer."""
    if isinstance(value, Mapping):
        names = {key: _name_in_mapping(value, key, name) if in_arguments else str(key) for key in value}
        in_arguments = in_arguments or "use" in value or name == "tune"
        return {key: _replace_secrets(item, change, names[key], in_arguments) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [
            _replace_secrets(item, change, _name_in_list(value, index, name), in_arguments)
            for index, item in enumerate(value)
        ]
    if in_arguments and is_secret(name, value):
        return change(str(value))
    if not isinstance(value, str):
        return value
    return _replace_within(value.replace(WITHHELD, MASK), [_IN_A_VALUE, _IN_A_COMMAND, _IN_JSON, _IN_A_HEADER], change)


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
    return _replace_within(text, [_IN_A_QUERY], lambda _: MASK)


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
