"""The private parts of Ray Train that distrain uses: its worker, and the context that `ray.train.get_context` gives.

The driver takes the place of Train's controller, which in Ray 2.61 cannot replace two workers at once, keep a spare, or
go on with fewer. This module must not import torch, whose absence a worker may have to report.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ray.train.v2._internal.execution.context import DistributedContext, TrainRunContext
from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker
from ray.train.v2._internal.util import bundle_to_remote_args
from ray.train.v2.api.config import RunConfig, ScalingConfig

# Train would take over `print` and the user's root logger.
_QUIET = {"RAY_TRAIN_ENABLE_PRINT_PATCH": "0", "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0"}


def actor_options(bundle: Mapping[str, float]) -> dict[str, Any]:
    """For a worker that reserves `bundle`."""
    return dict(bundle_to_remote_args(dict(bundle)))


class TrainWorker(RayTrainWorker):
    def take_rank(self, name: str, rank: int, nodes: Sequence[str]) -> None:
        """Tells this process, in Train's way and in torchrun's, its place among workers on these `nodes`."""
        node, size = nodes[rank], len(nodes)
        local_rank, node_rank = nodes[:rank].count(node), list(dict.fromkeys(nodes)).index(node)
        os.environ.update(_QUIET, RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))
        absent: Any = None  # distrain's workers never call `ray.train.report`, so they need no storage and no barrier
        run = TrainRunContext(RunConfig(name=name), None, ScalingConfig(num_workers=size), absent, absent)
        place = DistributedContext(rank, size, local_rank, nodes.count(node), node_rank)
        self.init_train_context(run, place, absent, absent, [], absent)
