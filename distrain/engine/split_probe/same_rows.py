"""Each worker builds its own Dataset, collate and transform. This sees that they all make the same batch."""

from distrain.config.references import Use
from distrain.config.sections.data import Data
from distrain.data.loading.content import changed_rows, sketch
from distrain.data.source import Source
from distrain.engine.parallel.world import World
from distrain.errors import InputError
from distrain.schedule.plan import MicroBatch


def require_same_rows(data: Data, world: World, source: Source, rows: int) -> None:
    """A collective, on the first `rows` of the first epoch."""
    origins = [getattr(given, "origin", given) for key, given in data.sources.items() if key.startswith("data.train")]
    if world.size == 1 or not (data.transform or any(isinstance(origin, Use) for origin in origins)):
        return
    own = sketch(1, lambda _: [*source.read([MicroBatch(0, 0, 0, 0, rows)])], out_of_time=lambda: False)
    if world.any(changed_rows(world.share(own), own) is not None):
        raise InputError(
            "data.train: the same rows come out differently on different workers. Likely cause: an order that depends "
            "on the process, as that of a set or of a folder's listing does, so sort it; or a Dataset that picks its "
            "own share by rank, so give it all the rows, which distrain deals out"
        )
