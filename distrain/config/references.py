"""`use` references: a class or function of the user's, with its arguments."""

import hashlib
import inspect
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distrain.config.decoding import read_value
from distrain.config.importing import FILES, import_source, located
from distrain.config.objects.given import DESCRIPTION, GivenObject, code_of
from distrain.config.paths import NameOrPath, texts
from distrain.config.schema import Integer, Place, Readable, describe, is_number, without_none
from distrain.errors import suggest
from distrain.redaction import WITHHELD, redacted, register
from distrain.storage import is_url

_OBJECT = "<Python object "


@dataclass(frozen=True)
class Use(Readable):
    """A class or function with its arguments. `use` is `file.py:name`, `module:name` or the thing itself.

    It may also be a `GivenObject`, which is built already.
    """

    KIND = "use"

    use: str | Callable[..., Any]
    args: dict[str, Any] = field(default_factory=dict)
    place: Place = field(default_factory=Place, compare=False, repr=False)

    @classmethod
    def read(cls, value: Any, place: Place) -> "Use":
        if not isinstance(value, Mapping):
            value = {"use": value}
        args = {str(name): item for name, item in value.items() if name != "use"}
        target, at = value.get("use"), place / "use"
        if isinstance(target, GivenObject):
            args.pop(DESCRIPTION, None)
            for name in args if target.role != "function" else ():
                (place / name).fail(f"the {target} is built already, and takes no arguments; set this on the object")
        if callable(target):
            return cls(target, args, place)
        if not isinstance(target, str) or not all(target.rpartition(":")):
            at.fail(f"expected file.py:name or module:name, not {describe(target)}")
        source, _, name = target.rpartition(":")
        return cls(f"{located(source, at)}:{name}", args, place)

    def __repr__(self) -> str:
        return f"Use(use={self.use!r}, args={redacted(self.args, arguments=True)!r})"

    def as_plain(self) -> dict[str, Any]:
        return {"use": self.use, **self.args}

    @property
    def name(self) -> str:
        return (self.use if isinstance(self.use, str) else name_of(self.use)).rpartition(":")[2]

    @property
    def given(self) -> GivenObject | None:
        return self.use if isinstance(self.use, GivenObject) else None

    def of(self, target: Callable[..., Any]) -> "Use":
        """The same, with another class, function or object in place of its own."""
        return Use(target, {name: item for name, item in self.args.items() if name != DESCRIPTION}, self.place)

    def load(self) -> Any:
        """Import the class or function. A given object is the user's own, and must only be looked at."""
        self._require_stored_arguments()
        register(self.args, arguments=True)  # a worker may have had the config as a pickle
        if not isinstance(self.use, str):
            return self.given.value if self.given else self.use
        source, _, name = self.use.rpartition(":")
        found: Any = import_source(source, name, self.place / "use")
        for part in name.split("."):
            if not hasattr(found, part):
                public = [known for known, item in vars(found).items() if callable(item) and known[0] != "_"]
                (self.place / "use").fail(f"{source} has nothing called {name}; {suggest(part, public)}")
            found = getattr(found, part)
        if not callable(found):
            (self.place / "use").fail(f"{name} is {describe(found)}, not a class or a function")
        return found

    def _require_stored_arguments(self) -> None:
        if DESCRIPTION in self.args:
            setting = self.place.key
            for_task = ". For the trained task, or to export it: distrain.open(DIR).task(use=...)"
            replace(self.place, file="").fail(
                f"this was a {self.name} object in Python, and a run stores no objects. To go on with the run, run "
                f"that program again. `eval` and `predict` take it as an override: {{{setting!r}: OBJECT}} in Python, "
                f"or {setting}=file.py:NAME for code that builds it{for_task if setting == 'task' else ''}"
            )
        for name, value in self.args.items():
            if isinstance(value, str) and value.startswith(_OBJECT):
                (self.place / name).fail("this was given as an object in Python, which is not stored; pass it again")
        for key, text, _ in texts(self.args):
            if WITHHELD in text:
                place = self.place / ".".join(map(str, key))
                place.fail(f"this secret is not stored where you can read it; pass it again, as {place.key}=VALUE")

    def checked(self, supplied: int = 0) -> "Use":
        """Check the arguments against the signature, and make those annotated `Path` absolute.

        distrain itself passes the first `supplied` arguments.
        """
        if self.given and not supplied:
            return self
        target = self.load()
        try:
            parameters = list(inspect.signature(target).parameters.values())[supplied:]
        except ValueError:  # written in C
            return self
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters)
        for name in self.args:
            if name not in named and not open_ended:
                choice = suggest(name, named) if named else "it takes none"
                (self.place / name).fail(f"{self.name} takes no argument called {name}; {choice}")
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in self.args:
                (self.place / name).fail(f"{self.name} needs this argument")
        hints = _hints(target)
        return replace(self, args={k: _argument(hints.get(k), v, self.place / k) for k, v in self.args.items()})

    def with_outside_paths(self) -> "Use":
        """Makes absolute the `Path` arguments from overrides and extended files, for a config that is read again."""

        def is_from_outside(place: Place, value: Any) -> bool:
            return place.holds_typed or (isinstance(value, str | list) and bool(os.path.dirname(place.origin)))

        outside = {name: value for name, value in self.args.items() if is_from_outside(self.place / name, value)}
        hints = _hints(self.load()) if outside else {}
        return replace(
            self, args=self.args | {k: _argument(hints.get(k), v, self.place / k) for k, v in outside.items()}
        )

    def build(self, *first: Any) -> Any:
        """Call it with its arguments, after any that distrain supplies. A given object is copied."""
        if self.given:
            return self.given()
        target = self.load()
        hints = _hints(target)
        return target(*first, **{name: _converted(hints.get(name), value) for name, value in self.args.items()})


def name_of(target: Any) -> str:
    """How an object given in Python is written in a stored config."""
    target = code_of(target.value) if isinstance(target, GivenObject) else target
    module = getattr(target, "__module__", None) or type(target).__module__
    return f"{FILES.get(module, module)}:{getattr(target, '__qualname__', type(target).__qualname__)}"


def stand_in(value: Any) -> str:
    """How any other object is written. An array's digest is there so that a change to it is noticed."""
    digest = f" {hashlib.sha256(repr(value.tolist()).encode()).hexdigest()[:12]}" if hasattr(value, "shape") else ""
    return f"{_OBJECT}{name_of(value)}{digest}>"


def _hints(target: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    except (NameError, TypeError, AttributeError):  # annotations that only a type checker can resolve
        return {}


def _argument(hint: Any, value: Any, place: Place) -> Any:
    """An argument checked against its annotation, if that is a simple one, with its paths made absolute."""
    hint = without_none(hint)
    if hint is Path and isinstance(value, str | os.PathLike):
        return place.resolve(value)
    if hint is NameOrPath and isinstance(value, str | os.PathLike):
        path, is_path = place.resolve(value), isinstance(value, os.PathLike) or value.startswith((".", "/", "~"))
        return path if is_path or os.path.isdir(path) else value
    if hint == list[Path] and isinstance(value, list):
        return [_argument(Path, item, place / index) for index, item in enumerate(value)]
    if hint is float and is_number(value):  # the user's code may take inf, which no setting does
        return value
    if hint in (int, float, bool, str) and isinstance(value, int | float | str | list):
        return read_value(Integer if hint is int else hint, value, place)
    return value


def _converted(hint: Any, value: Any) -> Any:
    """An argument as the Path or tuple that its annotation asks for, which a stored config cannot hold."""
    hint = without_none(hint)
    if hint == list[Path] and isinstance(value, list):
        return [_converted(Path, item) for item in value]
    if isinstance(value, list) and tuple in (hint, typing.get_origin(hint)):
        return tuple(value)
    return Path(value) if hint is Path and isinstance(value, str) and not is_url(value) else value
