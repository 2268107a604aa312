"""What a run's or a sweep's folder holds, from the docstrings in `distrain.layout`."""

import ast
import inspect

from distrain import layout
from docs.generate.markdown import assignments, table

_ONLY_IN_SWEEPS = (layout.SWEEP, layout.TRIALS, layout.DONORS)


def entries(kind: str) -> str:
    """`kind` is `run`, or `sweep` for what only a sweep has."""
    rows = []
    for constant, _, doc in assignments(ast.parse(inspect.getsource(layout)).body):
        name = getattr(layout, constant)
        if isinstance(name, str) and (name in _ONLY_IN_SWEEPS) == (kind == "sweep"):
            if not doc:
                raise ValueError(f"layout.{constant} needs a docstring below it")
            rows.append((f"`{name}`" if "." in name else f"`{name}/`", doc))
    return table(("Path", "Holds"), rows)
