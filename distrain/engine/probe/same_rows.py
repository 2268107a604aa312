"""Each worker builds its own Dataset, collate and transform. This sees that they all make the same batch."""

from distrain.config.data import Data
from distrain.config.references import Use
from distrain.data.content import changed_rows, sketch
from distrain.data.source import Source
from distrain.engine.team import Team
from distrain.errors import InputError
from distrain.plan import MicroBatch


def require_same_rows(data: Data, team: Team, source: Source, rows: int) -> None:
    """A collective, on the first `rows` of the first epoch."""
    if team.size == 1 or not (isinstance(data.train, Use) or data.transform):
        return
    own = sketch(1, lambda _: [*source.read([MicroBatch(0, 0, 0, 0, rows)])], out_of_time=lambda: False)
    if team.any(changed_rows(team.share(own), own) is not None):
        raise InputError(
            "data.train: the same rows come out differently on different workers. Likely cause: an order that depends "
            "on the process, as that of a set or of a folder's listing does, so sort it; or a Dataset that picks its "
            "own share by rank, so give it all the rows, which distrain deals out"
        )
