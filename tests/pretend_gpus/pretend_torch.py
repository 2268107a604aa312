"""Makes a CPU build of torch answer as if it had two GPUs, and refuse what they would refuse or get wrong.

All tensors stay on the CPU, and a mark on each storage says where it pretends to be. So this tries the code that is
only for GPUs: where its tensors are, the order of its streams, and its waits. It says nothing of kernels, NCCL,
memory or speed.
"""

import contextlib
import functools
import threading

import pretend_streams as streams
import torch
import torch.distributed as dist
from pretend_streams import Memory, current_stream, here, open_gpu, using
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy, aten._foreach_copy_)
NO_WORK = (aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.set_, aten._has_compatible_shallow_copy_type)
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)
HOST, PINNED = "host", "pinned"
REAL = torch._C.TensorBase


class _Call(threading.local):
    """Where the torch function that is running puts new tensors: None for beside its inputs."""

    asked, beside = None, None


call = _Call()


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor is where its rows are
        return REAL.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def memory_of(tensor):
    return getattr(storage_of(tensor), "memory", None)


def gpu_of(tensor):
    return getattr(memory_of(tensor), "gpu", None)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def place(tensor, where):
    if where != HOST and (storage := storage_of(tensor)) is not None and not hasattr(storage, "memory"):
        gpu = open_gpu(None if where == PINNED else where.index)
        storage.memory = Memory(None if where == PINNED else gpu)


class Functions(TorchFunctionMode):
    """Takes the device out of a call from Python, and leaves it for `Operators`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name, inputs = dict(kwargs or {}), getattr(func, "__name__", ""), tensors_in(args)
        gpu = next(filter(None, map(gpu_of, inputs)), None)
        if name in ("cpu", "cuda", "to"):
            copy = kwargs.pop("copy", False)
            wanted = (name,) if name != "to" else (args[1].device, args[1].dtype) if inputs[1:] else args[1:]
            device, dtype, queued, form = torch._C._nn._parse_to(*wanted, **kwargs)
            moves = device is not None and device.type != args[0].device.type
            kwargs = {"device": device, "dtype": dtype, "non_blocking": queued, "copy": copy or moves}
            func, args, kwargs = REAL.to, args[:1], kwargs | {"memory_format": form or torch.preserve_format}
        elif name in ("tolist", "numpy", "__array__", "untyped_storage") and (memory := memory_of(args[0])):
            assert not gpu or name in ("tolist", "untyped_storage"), f"{name} of a tensor on a GPU"
            if not gpu:
                memory.use(None, False, name)
            elif name == "tolist":
                current_stream(gpu).synchronize()
                memory.use(None, False, name)
        device = kwargs.get("device") and torch.device(kwargs["device"])
        asked = device and (device if device.type == "cuda" else HOST)
        if kwargs.pop("pin_memory", False) or (gpu and asked == HOST and kwargs.get("non_blocking")):
            asked = PINNED
        if device and device.type == "cuda":
            kwargs["device"] = "cpu"
        call.asked, call.beside = asked, gpu or HOST
        try:
            result = func(*args, **kwargs)
        finally:
            call.asked = call.beside = None
        for tensor in tensors_in(result) if asked and not inputs else ():
            place(tensor, asked)
        return result


class FunctionsInHooks(Functions):
    """For a backward pass. Autograd's own operators name the real device, and come by if a dispatch mode is on."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


class Operators(TorchDispatchMode):
    """Follows each operator, also those of autograd and DDP."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operators on the rows
        with torch._C.DisableTorchFunction():
            kwargs = kwargs or {}
            result = func(*args, **kwargs)
            is_dry_run = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)  # of DTensor's, for shapes
            if is_dry_run or func.is_view or func.overloadpacket is aten._unsafe_view:
                return result
            named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            changed = [named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
            inputs, written = tensors_in(named), tensors_in(changed)
            if func.namespace == "c10d":
                written = inputs
            made = [each for each in tensors_in(result) if not any(storage_of(each) is storage_of(i) for i in inputs)]
            gpu = next(filter(None, map(gpu_of, inputs)), None)
            # Outside any call from Python, it is DDP that allocates, beside the parameters.
            where = call.asked or gpu or (HOST if inputs else call.beside or (open_gpu() if streams._opened else HOST))
            for tensor in made:
                place(tensor, where)
            if func.overloadpacket not in NO_WORK:
                follow(func, named, inputs, [*written, *made])
            return result


def follow(func, named, read, written):
    used, kind = [*read, *written], func.overloadpacket
    gpu = next(filter(None, map(gpu_of, used)), None)
    on_host = [tensor for tensor in used if not gpu_of(tensor)] if gpu else []
    if kind not in (*COPIES, aten.index, aten.index_put_) and func.namespace != "c10d":
        scalars = [] if kind in (aten.stack, aten.cat) else [t for t in read if not t.dim() and not among(t, written)]
        assert all(among(tensor, scalars) or not tensor.numel() for tensor in on_host), f"{func} mixes GPU and host"
    stream = gpu and current_stream(gpu)
    if stream:
        stream.launch()
    for tensor in used:
        if memory := memory_of(tensor):
            memory.use(stream, among(tensor, written), str(func))
    masked = kind is aten.index and any(index.dtype == torch.bool for index in tensors_in(named["indices"]))
    queued = named.get("non_blocking") and all(map(memory_of, written))  # CUDA waits for a copy into unpinned memory
    if stream and (kind in WAITS or masked or (kind in COPIES and on_host and not queued)):
        stream.synchronize()


def among(tensor, tensors):
    return any(tensor is other for other in tensors)


def pinned(tensor):
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def grouped_by_pretend_device(group, *arguments, **options):
    groups = group(*arguments, **options)
    return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in groups.items()}


def install():
    tensor = {
        "device": property(lambda self: gpu_of(self) or real_device(self)),
        "is_cuda": property(lambda self: bool(gpu_of(self))),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "is_pinned": lambda self: bool(memory_of(self)) and not gpu_of(self),
        "pin_memory": pinned,
        "record_stream": lambda self, stream: memory_of(self).recorded.add(stream),
    }
    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 2,
        "get_device_capability": lambda device=None: (9, 0),
        "current_device": lambda: open_gpu().index,
        "set_device": lambda device: setattr(here, "gpu", open_gpu(getattr(device, "index", device)).index),
        "device": lambda device: using(gpu=device.index),
        "device_of": lambda like: using(gpu=like.device.index) if like.is_cuda else contextlib.nullcontext(),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": lambda stream: using(stream=stream, gpu=stream.device.index),
        "current_stream": current_stream,
        "set_sync_debug_mode": lambda mode: streams.debugging.update(waits=mode),
        "_sleep": lambda cycles: current_stream().launch(),
        "default_generators": (torch.default_generator,) * 2,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "mem_get_info": lambda device=None: (1 << 36, 1 << 36),
        "max_memory_reserved": lambda device: 1 << 30,
        "max_memory_allocated": lambda: 1 << 30,
        "memory_allocated": lambda: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "get_device_name": lambda: "a pretend GPU",
        "synchronize": streams.synchronize,
    }
    for owner, stand_ins in ((torch.Tensor, tensor), (torch.cuda, cuda)):
        for name, stand_in in stand_ins.items():
            setattr(owner, name, stand_in)
    torch.accelerator.current_stream = current_stream
    autocast, join, start = torch.autocast, dist.init_process_group, threading.Thread._bootstrap_inner
    torch.autocast = lambda device_type, *rest, **options: autocast("cpu", *rest, **options)
    dist.init_process_group = lambda backend, **options: join("gloo", **options)
    group = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = functools.partial(grouped_by_pretend_device, group)

    # torch leaves a mode for the length of a call, and FSDP asks for GPU memory in the hooks of a backward pass.
    run_backward = torch.autograd._engine_run_backward

    def run_backward_pretending(*arguments, **options):
        with FunctionsInHooks():
            return run_backward(*arguments, **options)

    torch.autograd._engine_run_backward = run_backward_pretending

    def start_pretending(thread):
        with Functions(), Operators():
            start(thread)

    threading.Thread._bootstrap_inner = start_pretending
    Functions().__enter__()
    Operators().__enter__()


def real_device(tensor):
    with torch._C.DisableTorchFunction():
        return REAL.device.__get__(tensor)
