"""A task under FSDP2. Its units are the blocks, and a root that has all other parameters, tied ones among them.

Between passes a parameter is a DTensor: this worker's rows of it. Those of no dimensions stay whole on every worker.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from distrain.checkpoint.shards import local_part
from distrain.checkpoint.weights import plain_name
from distrain.engine.metrics.torchmetrics import is_torchmetric
from distrain.engine.parallel.block_arguments import change_tensors, keep_changes_to_arguments, tensors_in
from distrain.engine.parallel.blocks import Blocks
from distrain.engine.parallel.fold import fold_into
from distrain.engine.parallel.sharding import refusals
from distrain.engine.parallel.sharding.block_order import BACKWARD, NO_BACKWARD, BlockOrder
from distrain.engine.parallel.sharding.lending import Lender
from distrain.engine.parallel.sharding.slots import RootCopy, Slot
from distrain.engine.parallel.sharding.weight_writes import WeightWrites
from distrain.engine.parallel.strategy import Compute, Loss
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.torch_internals import (
    at_end_of_backward,
    is_newest,
    is_of_a_parameter,
    is_view,
    parameter_table,
    reset_fsdp,
    scatter_unused_as_zeros,
    show_fsdp_all_tensors,
    tensor_hooks,
)

# torch 2.13 has renamed it, and warns of the old name.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Root(nn.Module):
    """What FSDP takes for the model, so that the task keeps its class, and may have any methods."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, run: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
        return run()


class _Scatter:
    """Takes the place of one unit's reduce-scatter. The step's sum is `total`, which is at least as wide as fp32."""

    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self.total: torch.Tensor | None = None

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False) -> None:
        """FSDP makes the gradients views of its first output in a step, and adds the later ones to them."""
        if self._model.in_forward:
            refusals.refuse_inner_backward()
        if not self._model.pass_counts:
            input_tensor.zero_()
        output_tensor.zero_()
        if self.total is None:
            self.total = output_tensor
        if self._model.folds:
            received = torch.empty_like(input_tensor)
            dist.all_to_all_single(received, input_tensor, group=group)
        else:
            received = torch.empty_like(output_tensor)
            _reduce_scatter(received, input_tensor, group=group)
        fold_into(self.total, received, len(received) // len(self.total))


class ShardedModel:
    """Shards the task, and runs its passes. If it `folds`, gradients are added in the order of the micro-batches."""

    def __init__(self, task: nn.Module, blocks: Blocks, world: World, folds: bool) -> None:
        refusals.check_parameters(task)
        prepare_modules(task, world.device)
        self.world, self.folds, self.in_forward, self.pass_counts = world, folds, False, True
        self.used: set[nn.Parameter] = set()  # by the last backward pass
        self._root = cast(Any, _Root(task))  # FSDP gives it more methods
        self._units: list[Any] = [*blocks.values(), self._root]
        self._scatters = [_Scatter(self) for _ in self._units]
        self._slots = self._shard(task, [*blocks, "the part outside the blocks"], world)
        self._scatter_of = {s.shard: each for each, own in zip(self._scatters, self._slots, strict=True) for s in own}
        self._unhooked = [list(slots) for slots in self._slots]
        self._gathered: list[nn.Parameter] = []
        group = world.host_group()
        self._order, self._lender = BlockOrder(list(blocks), group), Lender(self._units[:-1], group)
        self._writes, self._root_copy = WeightWrites(group), RootCopy(self._root, self._slots[-1])
        self._before_gather: Callable[[int], None] | None = None
        for number, block in enumerate(blocks.values()):
            block.register_forward_pre_hook(partial(self._announce, number), prepend=True)
            block.register_forward_pre_hook(partial(self._hook_gathered, number))
            block.register_forward_hook(partial(self._hand_on, number), prepend=True)
            keep_changes_to_arguments(block)
        with torch.no_grad():
            self._root(lambda: None)  # FSDP learns in its first pass which unit is the root
        reset_fsdp(self._root)
        for unit in self._units[:-1]:  # gathered weights that were first made under inference_mode could never train
            unit.unshard()
            unit.reshard()

    def _shard(self, task: nn.Module, names: list[str], world: World) -> list[list[Slot]]:
        """A block at a time goes to the device, and is cut there."""
        mesh = DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
        numbers = {each for each in task.parameters() if not each.dim()}
        for number in numbers:
            number.data = number.data.to(world.device)
        whole = {each: plain_name(name) for name, each in task.named_parameters() if each.dim()}
        slots = []
        for unit, name, scatter in zip(self._units, names, self._scatters, strict=True):
            places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
            for module in unit.modules():
                for key, each in parameter_table(module).items():
                    if each in whole:
                        places.setdefault(each, []).append((module, key))
            refusals.check_one_dtype(name, list(places))
            is_narrow = any(each.requires_grad and each.element_size() < 4 for each in places)
            policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_narrow else None)
            fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=numbers)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_reduce_scatter(scatter)
            scatter_unused_as_zeros(unit)  # or the workers' buffers could differ in size
            show_fsdp_all_tensors(unit, tensors_in, change_tensors)
            slots.append([Slot(whole[old], getattr(*at[0]), at, tensor_hooks(old)) for old, at in places.items()])
            for old, slot in zip(places, slots[-1], strict=True):
                vars(slot.shard).update(vars(old))
                old.data = old.new_empty(0)  # it lives on in `whole`, and must not hold the device's memory
        refusals.check_none_is_kept(task, {id(each): name for each, name in whole.items()})
        return slots

    # Hooks

    @torch.compiler.disable
    def _announce(self, number: int, *_: Any) -> None:
        if self._before_gather:  # not in a backward pass, in which the task's own checkpointing may call a block
            self._before_gather(number)

    @torch.compiler.disable
    def _hook_gathered(self, number: int, *_: Any) -> None:
        """FSDP keeps one object for each gathered parameter, which it makes when that is first needed."""
        self._writes.before(self._slots[number])
        waiting = self._unhooked[number]
        for slot in [each for each in waiting if each.shard.requires_grad]:
            self._gathered.append(gathered := slot.present)
            for hook in slot.hooks:
                gathered.register_hook(hook)
            gathered.register_post_accumulate_grad_hook(lambda _, shard=slot.shard: self.used.add(shard))
        waiting[:] = [each for each in waiting if not each.shard.requires_grad]

    @torch.compiler.disable
    def _hand_on(self, number: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        """FSDP is about to put hooks on these tensors, which gather the block again for its backward pass."""
        self._writes.after(self._slots[number])
        output = change_tensors(output, cache(_fit_for_a_hook))
        if self._before_gather:
            once = cache(partial(self._order.before_backward_of, number))
            hook = (lambda _: once()) if self.in_forward else refusals.refuse_backward_outside_training
            for tensor in (each for each in tensors_in(output) if each.requires_grad):
                tensor.register_hook(hook)
        return output

    # Training

    def clear_gradients(self) -> None:
        """The parameters' own are for the caller to clear."""
        for scatter in self._scatters:
            scatter.total = None

    def run_pass(self, compute: Compute, backward: Callable[[torch.Tensor, int], None]) -> Loss:
        """A collective: a forward pass, and a backward pass even if the loss counts for nothing."""
        found: list[Loss] = []

        def forward() -> torch.Tensor | None:
            self._hook_gathered(-1)
            found.append(loss := compute())
            graph = loss.unused if loss.objective is None else loss.objective
            if hasattr(graph, "device_mesh"):
                refusals.refuse_weights_outside()
            self._writes.after(self._slots[-1])
            if graph is None:
                self._order.end(NO_BACKWARD)
            else:
                self._order.before(BACKWARD)
                graph = graph.clone()
                graph.register_hook(lambda _: at_end_of_backward(self._order.end))  # before FSDP's last collectives
            self._writes.end()
            return graph

        self._order.begin()
        self._writes.begin()
        guard = refusals.guarding_shards(DTensor) if self._writes.is_looking else contextlib.nullcontext()
        self._before_gather, self.in_forward, self.used = self._order.before, True, set()
        try:
            with refusals.explaining_shards(), guard:
                graph = self._root(forward)
        except BaseException as error:
            if not is_lost_peer(error):
                reset_fsdp(self._root)
            raise
        finally:
            self._before_gather, self.in_forward = None, False
        self.pass_counts = found[0].counts
        if graph is None:
            reset_fsdp(self._root)
        else:
            backward(graph, found[0].weight)
        return found[0]

    def total_of(self, parameter: nn.Parameter) -> torch.Tensor:
        """This worker's rows of the step's gradient. A narrow parameter's own `grad` shows only where they lie."""
        own, total = local_part(parameter.grad), self._scatter_of[parameter].total
        assert total is not None
        return total.as_strided(own.shape, own.stride(), own.storage_offset())

    # Passes that train nothing

    def differentiate(
        self, compute: Compute, parameters: Sequence[nn.Parameter]
    ) -> tuple[Loss, Sequence[torch.Tensor | None]]:
        """See `ShardedTrial`."""
        try:
            loss = self.run_pass(compute, lambda graph, weight: (graph.float() * weight).backward())
            return loss, [
                None if each.grad is None or not loss.counts else local_part(each.grad) for each in parameters
            ]
        finally:
            self.clear_gradients()
            reset_fsdp(self._root)  # a backward pass that raised has left gradients on gathered weights
            for parameter in (*self._root.parameters(), *self._gathered):
                parameter.grad = None
            self._order.forget()
            self._writes.forget()

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """A collective. Within, a worker may run the model as it likes. At the end it serves those that still do."""
        with self._root_copy.in_place():
            self._before_gather = self._lender.before
            try:
                with refusals.explaining_shards(), refusals.guarding_shards(DTensor):
                    yield
                self._check_left_alone()
            except (Exception, SystemExit) as error:
                if not is_lost_peer(error):
                    self._serve_to_the_end()
                raise
            else:
                self._serve_to_the_end()
            finally:
                self._before_gather = None
                reset_fsdp(self._root)  # FSDP would prefetch by what this worker alone has run

    def _check_left_alone(self) -> None:
        for block, slots in zip(self._units[:-1], self._slots, strict=False):
            block.reshard()  # in case the callback has caught an exception of the block's
            for slot in slots:
                refusals.check_left_alone(slot, slot.shard)
        for slot, whole in zip(self._slots[-1], self._root_copy.parameters, strict=True):
            refusals.check_left_alone(slot, whole)

    def _serve_to_the_end(self) -> None:
        for block in self._units[:-1]:
            block.reshard()  # one in which the task raised is still gathered, and would sit the next gathering out
        self._lender.before(None)


def prepare_modules(task: nn.Module, device: torch.device) -> None:
    """FSDP moves only parameters and buffers to the device, and must keep each gathered weight where it has put it."""
    for module in task.modules():
        if is_torchmetric(module) or next(module.parameters(), None) is None:
            module.to(device)
        if isinstance(module, nn.RNNBase):  # on a GPU it would move them, and go on with the first step's values
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]


def _fit_for_a_hook(output: torch.Tensor) -> torch.Tensor:
    """A copy where FSDP's hook would be lost or late, or where the memory is that of a gathered weight.

    A change in place to a view, as `h += ...` makes to a Linear's output, drops its hooks. What a block has computed
    after its output, such as a loss that it keeps in an attribute, comes before that in the backward pass.
    """
    has_graph = output.requires_grad and torch.is_grad_enabled()
    is_unfit = is_of_a_parameter(output) or (has_graph and (is_view(output) or not is_newest(output)))
    return output.clone() if is_unfit else output
