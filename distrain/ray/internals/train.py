"""The private parts of Ray Train that distrain uses: its controller's callbacks and policies.

The controller unpickles classes from this module at every start, so it must not import torch.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ray
from ray.train import WorkerGroupError
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import state, worker_group
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

ShouldRetry = Callable[[int, list[int], str], bool]  # takes the number of retries so far, the dead ranks and the error


class SupervisedTrainer(DataParallelTrainer):
    """A trainer that asks `should_retry`, in its controller's process, whether to replace failed workers.

    It leaves out the placement group cleaner: a detached actor that, with no dashboard, outlives a killed driver for
    ever. That is not needed, since the controller ends only with the driver, and the driver's reservations end with it.
    """

    def __init__(self, function: Callable[[Any], None], should_retry: ShouldRetry, **options: Any) -> None:
        super().__init__(function, **options)
        self._should_retry = should_retry

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        unwanted = PlacementGroupCleanerCallback | DatasetsCallback
        return [
            _NoDatasets(),
            _NoBarrier(),
            *(callback for callback in callbacks if not isinstance(callback, unwanted)),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["failure_policy"] = _DelegatedFailurePolicy(self._should_retry)
        arguments["scaling_policy"] = _UncoordinatedScalingPolicy(arguments["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**arguments)


class _NoDatasets(WorkerGroupCallback):
    """Stands in for the callback that starts an actor for Ray Data's shards with every group of workers."""

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _NoBarrier(WorkerGroupCallback):
    """Keeps the controller from starting an actor for `ray.train.report`, which distrain's workers never call.

    The actor would import all of Ray Train and Ray Data, at every start and restart.
    """

    def before_worker_group_start(self, worker_group_context: Any) -> None:
        worker_group.SynchronizationActor = _AbsentActor()  # type: ignore[misc, assignment]
        state._shutdown_sync_actor = lambda sync_actor: None


class _AbsentActor:
    """Stands in for the barrier's class, and for its handle."""

    def options(self, **options: Any) -> "_AbsentActor":
        return self

    def remote(self, **arguments: Any) -> "_AbsentActor":
        return self

    @property
    def reset(self) -> Any:
        """Train resets the barrier when it replaces a single worker."""
        return SimpleNamespace(remote=lambda: ray.put(None))


class _UncoordinatedScalingPolicy(FixedScalingPolicy):
    """Does without Ray Data's autoscaling coordinator, another actor. The driver asks for hosts itself."""

    def _send_resource_request(self) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass

    def _cancel_resource_request(self) -> None:
        pass


class _DelegatedFailurePolicy(FailurePolicy):
    def __init__(self, should_retry: ShouldRetry) -> None:
        self._should_retry, self._retries = should_retry, 0

    def make_decision(self, training_failed_error: Exception) -> FailureDecision:
        if not isinstance(training_failed_error, WorkerGroupError) or not training_failed_error.worker_failures:
            return FailureDecision.RAISE
        failures = training_failed_error.worker_failures
        dead = sorted(rank for rank, error in failures.items() if isinstance(error, WorkerHealthCheckFailedError))
        if not self._should_retry(self._retries, dead, str(training_failed_error)):
            return FailureDecision.RAISE
        self._retries += 1
        return FailureDecision.RETRY
