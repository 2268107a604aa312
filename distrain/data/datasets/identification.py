"""Learns what a `use` gives, before Ray is up and without letting it start one."""

import weakref
from contextlib import suppress
from typing import Any

from distrain.config.references import Use
from distrain.data.datasets.map_style import LazyDataset, Outline, check_dataset, comes_from, outline
from distrain.data.datasets.sketching import sketch_dataset
from distrain.data.loading.without_ray import WantsRay, ray_held_back
from distrain.errors import DistrainError, InputError
from distrain.installed import users_line

# By the identity of a live `Use` and a seed: a Dataset's outline, or None for what needs Ray.
# The driver asks several questions about one config, and building can be slow.
_outlines: dict[tuple[int, int], Outline | None] = {}


def probe(key: str, use: Use, seed: int) -> LazyDataset | None:
    """The map-style Dataset that it builds, or None if it needs Ray."""
    lazy, found = LazyDataset(key, use, seed), None
    with suppress(WantsRay), ray_held_back():
        dataset = build(lazy)
        if not comes_from("ray.data", dataset):
            found = outline(check_dataset(dataset, key, use))
    if (id(use), seed) not in _outlines:
        weakref.finalize(use, _outlines.pop, (id(use), seed), None)
    _outlines[id(use), seed] = found and found._replace(sketch=sketch_dataset(lazy, seed))
    return lazy if found else None


def known_outline(use: Use, seed: int) -> Outline | None:
    return _outlines.get((id(use), seed))


def wants_ray(key: str, use: Use, seed: int) -> bool:
    if (id(use), seed) not in _outlines:
        probe(key, use, seed)
    return known_outline(use, seed) is None


def sketch_of(key: str, use: Use, seed: int) -> dict[str, Any] | None:
    found = None if wants_ray(key, use, seed) else known_outline(use, seed)
    return found.sketch if found else None


def build(lazy: LazyDataset) -> Any:
    try:
        return lazy.build()
    except DistrainError:
        raise
    except Exception as error:
        where = users_line(error, outermost=True)
        raise InputError(f"{lazy.key}: {lazy.use.name} raised {type(error).__name__}: {error}{where}") from error
