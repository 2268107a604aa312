"""Opens a part of a checkpoint, for any number of workers to read their rows from."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from distrain.checkpoint import file_names
from distrain.checkpoint.encoding import Description
from distrain.checkpoint.lazy import LazyTensor
from distrain.checkpoint.parts import PiecedTensor, assemble
from distrain.checkpoint.safetensors_file import DTYPES, SafetensorsFile
from distrain.errors import InputError
from distrain.storage import Location

MAX_OPEN_FILES = 128


class PartReader:
    """`names` are the files of one `part` of the checkpoint in `folder`, as its manifest has them."""

    def __init__(self, folder: Location, part: str, names: Iterable[str]) -> None:
        self._folder, self._part = folder, part
        self._names: defaultdict[tuple[str | None, int], list[str]] = defaultdict(list)
        for name in names:
            if (worker := file_names.writer_of(name)) is not None:
                self._names[file_names.frozen_folder_of(name), worker].append(name)
        self._open: dict[str, SafetensorsFile] = {}

    def tree(self) -> Any:
        """On a disk the files are opened now, so that they can still be read once the checkpoint has been pruned."""
        outline = self._folder / file_names.outline(self._part)
        names = [name for names in self._names.values() for name in names]
        for name in names[:MAX_OPEN_FILES] if self._folder.local else []:
            self._file(name)
        try:
            return assemble(outline.read_json(), self.tensor)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{outline} is damaged: {error}") from None

    def tensor(self, description: Description) -> PiecedTensor:
        return PiecedTensor(description, self._piece)

    def _piece(self, description: Description, worker: int, rows: range) -> LazyTensor:
        name, shape = description["tensor"], description["shape"]
        form = (DTYPES[description["dtype"]], (len(rows), *shape[1:]) if shape else ())
        for file in map(self._file, self._names[description.get("folder"), worker]):
            if name in file and ((piece := file.tensor(name)).dtype, piece.shape) == form:
                return piece
        raise InputError(f"the checkpoint {self._folder} is damaged: it lacks worker {worker}'s rows of {name}")

    def _file(self, name: str) -> SafetensorsFile:
        if name not in self._open:
            if len(self._open) == MAX_OPEN_FILES:
                self._open.popitem()  # the newest, as the files are read round and round
            try:
                self._open[name] = SafetensorsFile(file_names.locate(self._folder, name))
            except FileNotFoundError:
                raise InputError(f"the checkpoint {self._folder} is damaged: {name} is missing") from None
        return self._open[name]
