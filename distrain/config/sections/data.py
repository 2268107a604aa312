"""The `data` section."""

import codecs
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from distrain.config.decoding import PathOrUrl, read_path, read_value
from distrain.config.references import Use
from distrain.config.schema import (
    ByName,
    Integer,
    ListOf,
    Place,
    Readable,
    Reader,
    Section,
    describe,
    is_number,
    setting,
    settings_of,
)
from distrain.config.units import Size
from distrain.errors import suggest
from distrain.storage import is_url

Origin = str | Use  # where rows come from: a table's path or URL, or code

_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".json", ".txt", ".gz")  # a missing `logs:day.csv` is no code


def read_origin(value: Any, place: Place) -> Origin:
    is_use = isinstance(value, Mapping) or callable(value) or _names_code(value, place)
    return Use.read(value, place) if is_use else read_path(value, place)


def _names_code(value: Any, place: Place) -> bool:
    """`file.py:name` or `module:name`, unless it is a URL or there is a file or folder of that very name."""
    if not isinstance(value, str) or is_url(value):
        return False
    source, _, name = value.rpartition(":")
    looks_like_code = _is_dotted(name) and (source.endswith(".py") or _is_dotted(source))
    looks_like_table = name.lower().endswith(_TABLE_SUFFIXES)
    return looks_like_code and not looks_like_table and not os.path.lexists(place.resolve(value))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


OWN_SETTINGS = ("columns", "csv", "dtypes", "fill", "map", "pack", "shuffle", "weights")


@dataclass(frozen=True)
class From(Readable):
    """Rows with `settings` of their own, in place of those of the `data` section. In a mixture they have a weight."""

    origin: Origin
    settings: dict[str, Any]
    weight: float = 0.0

    @classmethod
    def read(cls, value: Any, place: Place, in_mixture: bool = False) -> "From":
        known = ("from", *(["weight"] if in_mixture else []), *OWN_SETTINGS)
        if not isinstance(value, Mapping):
            place.fail(f"expected a mapping such as {{from: web/, weight: 0.7}}, not {describe(value)}")
        for name in value.keys() - set(known):
            (place / name).fail(f"a source has no such setting; {suggest(str(name), known)}")
        if "from" not in value:
            (place / "from").fail("this setting is required: a table, or a `use` for a Dataset")
        weight = value.get("weight", 0.0)
        if in_mixture and not (is_number(weight) and 0 < weight < math.inf):
            (place / "weight").fail(
                "give a number above 0: the source's part of every step, beside the others' weights"
            )
        settings = {name: _read_own(name, value[name], place / name) for name in OWN_SETTINGS if name in value}
        return cls(read_origin(value["from"], place / "from"), settings, float(weight))

    def as_plain(self) -> dict[str, Any]:
        return {"from": self.origin, **({"weight": self.weight} if self.weight else {}), **self.settings}


def _read_own(name: str, value: Any, place: Place) -> Any:
    """Null turns off what the source would inherit."""
    if value is None:
        return getattr(Data(train=""), name)
    return read_value(settings_of(Data)[name].hint, value, place)


@dataclass(frozen=True)
class Mix(Readable):
    """Training rows from several sources, by name."""

    sources: dict[str, From]

    @classmethod
    def read(cls, value: Any, place: Place) -> "Mix":
        for name in value.keys() - {"mix"}:
            (place / name).fail("only `mix` goes here; give other settings to a source, or to the `data` section")
        sources, place = value["mix"], place / "mix"
        if not isinstance(sources, Mapping) or not sources:
            place.fail(f"expected sources by name, such as {{web: {{from: web/, weight: 1}}}}, not {describe(sources)}")
        return cls({str(name): From.read(each, place / name, in_mixture=True) for name, each in sources.items()})

    def as_plain(self) -> dict[str, Any]:
        return {"mix": self.sources}


def _read_rows(value: Any, place: Place) -> Origin | From:
    has_own_settings = isinstance(value, Mapping) and "from" in value and "use" not in value
    return From.read(value, place) if has_own_settings else read_origin(value, place)


def _read_train(value: Any, place: Place) -> Origin | From | Mix:
    is_mixture = isinstance(value, Mapping) and "mix" in value and "use" not in value
    return Mix.read(value, place) if is_mixture else _read_rows(value, place)


def _read_valid(value: Any, place: Place) -> Origin | float | dict[str, Origin | From]:
    if isinstance(value, str) and re.fullmatch(r"[0-9.,]+ ?%|0?[.,][0-9]+", value):
        place.fail(f"it is the text {value!r}; write a fraction of the training rows as a number, such as 0.1")
    if is_number(value):
        if not 0 < value < 1:
            place.fail(f"it is {value}; a fraction of the training rows must lie between 0 and 1, such as 0.1")
        return float(value)
    if isinstance(value, Mapping) and "use" not in value:
        if isinstance(value.get("mix"), Mapping) and not value["mix"].keys() & {"use", "from"}:
            place.fail("only training rows are mixed; name each validation set, as in {web: {from: ...}, code: ...}")
        if "from" in value and value.keys() & set(OWN_SETTINGS):
            place.fail("a set with settings of its own needs a name, as in {web: {from: ..., map: ...}}")
        return {str(name): _read_rows(item, place / name) for name, item in value.items()}
    return read_origin(value, place)


ValidationSets = Annotated[
    Origin | float | dict[str, Origin | From], Reader(_read_valid, "path, use, fraction or mapping")
]


def _read_memory(value: Any, place: Place) -> Size:
    if is_number(value) and value < 10**5:
        place.fail(f"it is {value}, which would be bytes; give the unit, as in 500MB or 2GB")
    return Size.read(value, place)


def _read_fill(value: Any, place: Place) -> bool | int | float | str:
    if not isinstance(value, bool | int | float | str) or (isinstance(value, int) and abs(value) >= 2**63):
        place.fail(f"it is {describe(value)}; give one number or text, which in a list stands in for each null item")
    return value


@dataclass(frozen=True, kw_only=True)
class Csv(Section):
    separator: str | None = setting(
        None, doc="The character between cells. By default, a comma, semicolon, tab or vertical bar is detected."
    )
    decimal: Literal[".", ","] | None = setting(
        None, doc="The decimal mark. The other of the two is then taken to separate thousands."
    )
    header_line: Integer | None = setting(
        None,
        at_least=0,
        doc="The number of the line with the column names, or 0 if there is none. By default it is the first line "
        "below any title.",
    )
    quotes: bool = setting(
        True,
        doc='Whether cells may be quoted. With `false`, `"` is an ordinary character, as in many TSV files of raw '
        "text.",
    )
    encoding: str | None = setting(None, doc="The text encoding, such as `cp1252` or `utf-16`. The default is UTF-8.")
    text: ListOf[str] = setting(list, doc="Columns to keep as text even where they look like numbers.")

    def __repr__(self) -> str:
        """The stored format: this text goes into the names of prepared copies."""
        return (
            f"Csv(separator={self.separator!r}, decimal={self.decimal!r}, header_line={self.header_line!r}, "
            f"quotes={self.quotes!r}, encoding={self.encoding!r}, text={self.text!r})"
        )

    def __post_init__(self) -> None:
        if self.separator == r"\t":  # what a shell, or YAML outside double quotes, makes of a tab
            object.__setattr__(self, "separator", "\t")

    def check(self, place: Place) -> None:
        mark = self.separator
        is_usable = mark is None or (len(mark.encode()) == 1 and mark not in '"\r\n\0')
        if not is_usable:
            (place / "separator").fail(f'it is {mark!r}; it must be one ASCII character, such as ";" or "\\t"')
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, ValueError):
            (place / "encoding").fail(f"there is no text encoding called {self.encoding}; try utf-8 or cp1252")


@dataclass(frozen=True, kw_only=True)
class Pack(Section):
    column: str = setting(
        doc="The column with each document's list of tokens. Other lists of numbers, such as labels, are packed "
        "alongside."
    )
    length: Integer = setting(at_least=1, doc="The number of tokens in each packed row.")

    @property
    def position_column(self) -> str:
        return f"{self.column}_position"


@dataclass(frozen=True, kw_only=True)
class Data(Section):
    train: Annotated[Origin | From | Mix, Reader(_read_train, "path, use or mix")] = setting(
        doc="A table (a file, folder, glob or URL), a `use` that builds a map-style Dataset or a Ray Dataset, or a "
        "mixture, such as `{mix: {web: {from: web/, weight: 3}, code: {from: code/, weight: 1}}}`.",
    )
    valid: ValidationSets | None = setting(
        None,
        doc="A table or a `use`, as for `train`; a fraction of the training rows to hold out, such as 0.1; or several "
        "sets, as `{name: data, ...}`, of which the first ranks checkpoints.",
    )
    shuffle: bool = setting(
        True, doc="Take the rows in a new seeded order in each epoch. `false` keeps the stored order."
    )
    drop_last: bool = setting(False, doc="Leave out an epoch's last batch if it has fewer than `batch_size` rows.")
    loaders: Integer = setting(
        0,
        at_least=0,
        may_change=True,
        doc="The number of processes that load data for each worker, like a DataLoader's `num_workers`. It never "
        "changes a result.",
    )
    memory: Annotated[Size, Reader(_read_memory, Size.KIND)] = setting(
        Size(2 * 10**9),
        doc="Each worker's memory budget for a table. A table of more than half this size is streamed. Allow for a "
        "peak of twice the budget.",
    )
    columns: ListOf[str] | None = setting(None, doc="The columns to read from a table. The default is all of them.")
    map: Use | None = setting(
        None,
        doc="A function from a dict of columns to a dict of columns, such as a tokenizer. It is applied once, before "
        "training, and its output is stored.",
    )
    pack: Pack | None = setting(None, doc="Lay documents end to end, and cut them into rows of one length.")
    collate: Use | None = setting(
        None,
        doc="A function that joins a list of a Dataset's rows into a batch. The default is torch's `default_collate`.",
    )
    transform: Use | None = setting(
        None, doc="A function that is applied to each micro-batch before the task gets it, such as an augmentation."
    )
    weights: str | None = setting(
        None, doc="The column, or the Dataset's attribute, with each row's weight. Rows are drawn in proportion to it."
    )
    group_by_length: str | None = setting(
        None,
        doc="The column, or the Dataset's attribute, that gives each row's length. Rows of about the same length then "
        "share a batch.",
    )
    exclude: PathOrUrl | None = setting(
        None, doc="The path of another run's `skip_batches.json`. The rows that it lists are left out of training."
    )
    revision: Integer = setting(
        0,
        at_least=0,
        may_change=True,
        doc="A run refuses to resume if its Dataset's rows have changed. Raise this number to say that you meant the "
        "change.",
    )
    dtypes: ByName[Literal["float32", "float64", "int64"]] = setting(
        dict,
        may_change=True,
        doc="The tensor type for a column, such as `{time: float64}`. By default, floats are `float32` and integers "
        "`int64`.",
    )
    fill: ByName[Annotated[bool | int | float | str, Reader(_read_fill, "number, text or boolean")]] = setting(
        dict, may_change=True, doc="The value that replaces a column's nulls, such as `{age: 0}`."
    )
    csv: Csv = setting(Csv, may_change=True, doc="How to read CSV and TSV files whose layout cannot be detected.")

    @property
    def sets(self) -> dict[str, Origin | From | Mix | float]:
        """Each set of rows by the setting that names it. The training set comes first."""
        sets: dict[str, Origin | From | Mix | float] = {"data.train": self.train}
        if isinstance(self.valid, dict):
            return sets | {f"data.valid.{name}": origin for name, origin in self.valid.items()}
        return sets if self.valid is None else sets | {"data.valid": self.valid}

    @property
    def sources(self) -> dict[str, Origin | From]:
        """Each table or Dataset by the setting that names it, those of a mixture included."""
        sources: dict[str, Origin | From] = {}
        for key, given in self.sets.items():
            if isinstance(given, Mix):
                sources |= {f"{key}.mix.{name}": source for name, source in given.sources.items()}
            elif not isinstance(given, float):
                sources[key] = given
        return sources

    @property
    def in_force(self) -> dict[str, "Data"]:
        """This section as it holds for each of the `sources`."""
        return {
            key: replace(self, **given.settings) if isinstance(given, From) else self
            for key, given in self.sources.items()
        }

    @property
    def functions(self) -> list[Use]:
        """The uses that are called with rows."""
        uses = [self.collate, self.transform, self.map, *(each.map for each in self.in_force.values())]
        return [use for use in uses if use]

    def check(self, place: Place) -> None:
        if isinstance(self.train, Mix) and self.group_by_length:
            (place / "group_by_length").fail("a mixture cannot be grouped so; use batch_size: {total, of}")
        for key, own in self.in_force.items():
            own._check_source(place if own is self else replace(place, key=key), key.startswith("data.train"))

    def _check_source(self, place: Place, training: bool) -> None:
        for name in ("weights", "group_by_length") if training else ():
            if getattr(self, name) is not None and not self.shuffle:
                (place / name).fail("it reorders the rows, so it cannot go with `shuffle: false`; remove one of them")
            if getattr(self, name) is not None and self.pack:
                (place / name).fail("a packed row holds several documents, so it cannot go with `pack`; remove one")
        if self.columns == []:
            (place / "columns").fail("the list is empty; name at least one column, or leave the setting out")
