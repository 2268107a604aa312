"""A task under FSDP2. Its units are the blocks, and a root that has all other parameters, tied ones among them.

Between passes a parameter is a DTensor: this worker's rows of it. Those of no dimensions stay whole on every worker.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from distrain.checkpoint.shards import held_rows, is_sharded, local_part
from distrain.checkpoint.weights import plain_name
from distrain.engine.parallel.blocks import Blocks, change_tensors
from distrain.engine.parallel.fold import fold_into
from distrain.engine.parallel.sharding import refusals
from distrain.engine.parallel.sharding.block_order import BlockOrder
from distrain.engine.parallel.sharding.lending import Lender
from distrain.engine.parallel.strategy import Compute, Loss
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.torch_internals import is_view, parameter_table, tensor_hooks


class _Root(nn.Module):
    """What FSDP takes for the model, so that the task keeps its class, and may have any methods."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, run: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
        return run()


class _Slot(NamedTuple):
    """Where a sharded parameter lies, and its gathered copy while there is one. `hooks` are the task's own."""

    shard: nn.Parameter
    table: dict[str, Any]
    name: str
    hooks: list[Callable[[torch.Tensor], Any]]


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
            dist.reduce_scatter_tensor(received, input_tensor, group=group)
        fold_into(self.total, received, len(received) // len(self.total))


class ShardedModel:
    """Shards the task, and runs its passes. If it `folds`, gradients are added in the order of the micro-batches."""

    def __init__(self, task: nn.Module, blocks: Blocks, world: World, folds: bool) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            refusals.refuse(f"it needs torch 2.13, and this is {torch.__version__}")
        refusals.check_parameters(task)
        self.world, self.folds, self.in_forward, self.pass_counts = world, folds, False, True
        self.used: set[nn.Parameter] = set()  # by the last backward pass
        self._root: Any = _Root(task)
        self._units: list[Any] = [*blocks.values(), self._root]
        self._scatters = [_Scatter(self) for _ in self._units]
        self._slots = self._shard(task, [*blocks, "the part outside the blocks"], world)
        self._scatter_of = {s.shard: each for each, own in zip(self._scatters, self._slots, strict=True) for s in own}
        self._unhooked = [list(slots) for slots in self._slots]
        group = world.host_group()
        self._order, self._lender = BlockOrder(list(blocks), group), Lender(self._units[:-1], group)
        self._before_gather: Callable[[int], None] | None = None
        for number, block in enumerate(blocks.values()):
            block.register_forward_pre_hook(partial(self._announce, number), prepend=True)
            block.register_forward_pre_hook(partial(self._hook_gathered, number))
            block.register_forward_hook(_without_views, prepend=True)
        with torch.no_grad():
            self._root(lambda: None)  # FSDP learns in its first pass which unit is the root
        self._root.reset_iter_state()

    def _shard(self, task: nn.Module, names: list[str], world: World) -> list[list[_Slot]]:
        """A block at a time goes to the device, and is cut there."""
        mesh = DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
        numbers = {each for each in task.parameters() if not each.dim()}
        for number in numbers:
            number.data = number.data.to(world.device)
        whole = {each: plain_name(name) for name, each in task.named_parameters() if each.dim()}
        slots = []
        for unit, name, scatter in zip(self._units, names, self._scatters, strict=True):
            tables = (parameter_table(module) for module in unit.modules())
            places = {each: (table, key) for table in tables for key, each in table.items() if each in whole}
            refusals.check_one_dtype(name, list(places))
            is_narrow = any(each.requires_grad and each.element_size() < 4 for each in places)
            policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_narrow else None)
            fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=numbers)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_reduce_scatter(scatter)
            slots.append([_Slot(table[key], table, key, tensor_hooks(old)) for old, (table, key) in places.items()])
            for old, (table, key) in places.items():
                vars(table[key]).update(vars(old))
                old.data = old.new_empty(0)  # it lives on in `whole`, and must not hold the device's memory
        self._root.set_reduce_scatter_unused_params(True)  # or the workers' buffers could differ in size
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
        waiting = self._unhooked[number]
        for slot in [each for each in waiting if each.shard.requires_grad]:
            gathered = slot.table[slot.name]
            for hook in slot.hooks:
                gathered.register_hook(hook)
            gathered.register_post_accumulate_grad_hook(lambda _, shard=slot.shard: self.used.add(shard))
        waiting[:] = [each for each in waiting if not each.shard.requires_grad]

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
            self._order.end(has_backward=graph is not None)
            return None if graph is None else graph.clone()

        self._order.begin()
        self._before_gather, self.in_forward, self.used = self._order.before, True, set()
        try:
            with refusals.explaining_shards():
                graph = self._root(forward)
        except BaseException as error:
            if not is_lost_peer(error):
                self._root.reset_iter_state()
            raise
        finally:
            self._before_gather, self.in_forward = None, False
        self.pass_counts = found[0].counts
        if graph is None:
            self._root.reset_iter_state()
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
            self._root.zero_grad()
            self._order.forget()

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """A collective. Within, a worker may run the model as it likes. At the end it serves those that still do."""
        with self._with_root_gathered():
            self._before_gather = self._lender.before
            try:
                with refusals.explaining_shards():
                    yield
            except (Exception, SystemExit) as error:
                if not is_lost_peer(error):
                    self._serve_to_the_end()
                raise
            else:
                self._serve_to_the_end()
            finally:
                self._before_gather = None

    def _serve_to_the_end(self) -> None:
        for block in self._units[:-1]:
            block.reshard()  # one in which the task raised is still gathered, and would sit the next gathering out
        self._lender.before(None)

    @contextlib.contextmanager
    def _with_root_gathered(self) -> Iterator[None]:
        """A callback finds the root's gradients, and what it does to the root's weights reaches their shards."""
        before = [local_part(slot.shard).clone() for slot in self._slots[-1]]
        self._root.unshard()
        gathered = [slot.table[slot.name] for slot in self._slots[-1]]
        for slot, whole in zip(self._slots[-1], gathered, strict=True):
            whole.grad = slot.shard.grad
        try:
            yield
        finally:
            for slot, whole, then in zip(self._slots[-1], gathered, before, strict=True):
                whole.grad = None
                if not is_sharded(slot.table[slot.name]):  # `state_dict` and a backward pass let go of the copy
                    rows, own = held_rows(slot.shard), local_part(slot.shard)
                    now = whole.detach()[rows.start : rows.stop]
                    torch.where(now != then, now, own, out=own)
                    slot.shard.requires_grad_(whole.requires_grad)
            self._root.reset_iter_state()  # FSDP would prefetch by what this worker alone has run


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """A change in place to a view, as `h += ...` makes to a Linear's output, would drop FSDP's hook on it."""
    return change_tensors(output, lambda each: each.clone() if each.requires_grad and is_view(each) else each)
