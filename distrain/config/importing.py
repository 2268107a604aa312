"""Imports the file or module that a `use` names."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from distrain.config.schema import Place
from distrain.installed import users_line

FILES: dict[str, str] = {}  # module name -> the file that a `use` loaded it from


def located(source: str, place: Place) -> str:
    """A `use`'s file or module, in a form that needs no config file to be found.

    A module is looked for beside the config. One that is beside an extended file instead becomes `folder/module`.
    """
    if source.endswith(".py") or os.sep in source:
        return place.resolve(source)
    if not place.extended or source.partition(".")[0] == "distrain":
        return source
    for file in (place.origin, "", *reversed(place.extended)):
        folder = os.path.abspath(place.base / os.path.dirname(file))
        stem = os.path.join(folder, *source.split("."))
        if os.path.isfile(f"{stem}.py") or os.path.isfile(os.path.join(stem, "__init__.py")):
            return source if folder == os.path.abspath(place.base) else os.path.join(folder, source)
    return source


def import_source(source: str, name: str, place: Place) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):
        place.fail(f"cannot load {name}: there is no file {source}")
    folder, module = os.path.split(source)
    if not is_file and (folder := folder or str(place.base)) not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(source) if is_file else importlib.import_module(module)
    except Exception as error:
        where = users_line(error)
        place.fail(f"cannot load {name}: importing {source} raised {type(error).__name__}: {error}{where}")


def _import_file(file: str) -> ModuleType:
    """Import a file as a script's neighbour would be, so that it can import its own neighbours."""
    folder, stem = os.path.dirname(file), Path(file).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    taken = stem in sys.modules and getattr(sys.modules[stem], "__file__", None) != file
    name = f"{Path(stem).stem}_{hashlib.sha256(file.encode()).hexdigest()[:8]}" if taken or "." in stem else stem
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    FILES[name] = file
    return sys.modules[name]
