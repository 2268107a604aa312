"""What a worker does as it trains, so that the others could go on without it and it without them."""

from typing import Any

import torch

from distrain.engine.healing import piggyback
from distrain.engine.healing.ledger import Ledger
from distrain.engine.healing.own_state import OwnState
from distrain.engine.healing.piggyback import Received
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.parallel.strategy import Reduced
from distrain.engine.parallel.world import World
from distrain.hub.messages import Link
from distrain.trees import map_tensors

EXCHANGE_EVERY = 100  # steps. A report goes then too, so that the ledger stays short; by default one is due anyway


class Backup:
    """Sends each step's metrics and this worker's own state along with the gradients, and keeps everyone's."""

    def __init__(self, own: OwnState, reporter: Reporter, world: World, link: Link) -> None:
        self.own, self._world, self._link = own, world, link
        self._outputs = reporter.outputs
        self.ledger = Ledger()
        reporter.on_report = self.ledger.close
        self._sent: Any = None

    def piggyback(self) -> tuple[torch.Tensor, bool]:
        """After a step's forward passes: the words to send, and whether there are too many."""
        self._sent = (self._outputs.of_step(), self.own.of_step())
        words = piggyback.encode(self._sent, self._world.device)
        return (torch.zeros(0, device=self._world.device), True) if words is None else (words, False)

    def receive(self, reduced: Reduced) -> Received:
        """A collective, if some worker's was too large to ride along."""
        if reduced.flags.oversize:
            return self._world.gather(map_tensors(self._sent, lambda tensor: tensor.to("cpu", copy=True)))
        assert reduced.piggybacks is not None
        return reduced.piggybacks

    def keep(self, received: Received, is_outdated: bool) -> None:
        """The last thing before the update. A collective if the own states have changed since they were sent."""
        if is_outdated:
            self.own.exchange()
        else:
            self.own.hear(received)
        self.ledger.forget_before(self._link.backed_up)
        self.ledger.add(received)
