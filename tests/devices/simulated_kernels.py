"""The operators of a simulated GPU: torch's PrivateUse1 device, as "sim", over host memory.

Its tensors are plain tensors, so autograd, autocast, optimizers and dynamo all work. Each kernel
runs on the CPU, after the checks that a real device would make, and `gpu` keeps the counts.
It knows nothing of inductor, NCCL, streams, fragmentation or speed.
"""

import re
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_DEVICE_LIBRARY, _HALVES = torch.library.Library("aten", "IMPL"), (torch.float16, torch.bfloat16)
_FALLBACKS, _COLLECTIVES = torch.library.Library("_", "IMPL"), torch.library.Library("c10d", "IMPL")

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
_VIEWS |= {"view_as_real", "view_as_complex"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


@dataclass
class GPU:
    card: str = "h100"
    capacity: int = 0  # these three in bytes
    allocated: int = 0
    peak: int = 0
    fault: str | None = None  # what every operation raises, as under an old driver
    generator: torch.Generator = field(default_factory=torch.Generator)
    launches: int = 0
    waits: list[str] = field(default_factory=list)  # by the host, each with its cause and line
    attention: Counter = field(default_factory=Counter)  # calls, by the kernel that took them
    graphs: int = 0  # that were compiled
    graph_runs: int = 0
    compiled_calls: Counter = field(default_factory=Counter)  # by region
    eager_calls: Counter = field(default_factory=Counter)  # of regions meant to run as one graph


gpu = GPU()


def wait(cause):
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("shoestring."):
        frame = frame.f_back
    place = f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the caller"
    gpu.waits.append(f"{cause} in {place}")


def register_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    own = {"resize_": _resize, "_copy_from": _copy, "is_pinned": lambda *_: False}
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if "::" in name or name in own or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name.startswith(("_foreach", "_fused_adam")):
            op = getattr(getattr(aten, name), overload or "default")
            _DEVICE_LIBRARY.impl(op, _kernel(op, name), "PrivateUse1")
    for name, kernel in own.items():
        _DEVICE_LIBRARY.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _DEVICE_LIBRARY.impl("scaled_dot_product_attention", _attention, key)
        _DEVICE_LIBRARY.impl("rms_norm", _rms_norm, key)
    _register_autocast()
    _register_collectives()
    _patch_storages()


# Memory


def _on_host(tensor):
    """The same memory, as a CPU tensor."""
    if tensor.is_cpu:
        return tensor
    memory = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    twin = torch.empty(0, dtype=tensor.dtype)
    return twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(tensor, into=None):
    """Takes over a CPU tensor's memory, which counts as allocated until it is freed."""
    host = tensor.untyped_storage()
    size = host.nbytes()
    if gpu.fault:
        raise RuntimeError(gpu.fault)
    if gpu.card == "mps" and tensor.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    if gpu.allocated + size > gpu.capacity:
        if gpu.card == "mps":
            raise RuntimeError(f"MPS backend out of memory. Tried to allocate {size} bytes")
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    device = torch.device("sim:0")
    memory = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
    memory.host = host
    _count(size)
    weakref.finalize(memory, _count, -size)
    result = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, result, memory, *layout)
    return result


def _count(size):
    gpu.allocated += size
    gpu.peak = max(gpu.peak, gpu.allocated)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _on_device(_on_host(tensor).clone().resize_(size), into=tensor)
    return tensor


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and source.numel() and not non_blocking:
        wait("a copy to the host" if target.is_cpu else "a blocking copy to the device")
    gpu.launches += 1
    _on_host(target).copy_(_on_host(source))
    return target


def _patch_storages():
    """They have no allocator, so FSDP never frees a gathered weight here. Nothing is pinned."""
    storage = torch.UntypedStorage
    clone, resize = storage.clone, storage.resize_

    def clone_anywhere(memory):
        if memory.device.type != "sim":
            return clone(memory)
        copy = torch.empty(0, dtype=torch.uint8).set_(clone(memory.host))
        return _on_device(copy).untyped_storage()

    storage.clone = clone_anywhere
    storage.resize_ = lambda own, size: own if own.device.type == "sim" else resize(own, size)
    Tensor.pin_memory = Tensor.clone


# Ordinary operators


def _each_tensor(function, value):
    """As `tree_map_only`, which would take most of the simulator's time."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_each_tensor(function, each) for each in value])
    if type(value) is dict:
        return {key: _each_tensor(function, each) for key, each in value.items()}
    return value


def _run_on_host(op, args, kwargs, check, is_mutable=False):
    """`check` is given each tensor that was on the host already."""
    pairs = {}

    def lend(tensor):
        if tensor.is_cpu:
            check(tensor)
            return tensor
        twin = _on_host(tensor)
        pairs[id(twin)] = tensor, twin
        return twin

    result = op(*_each_tensor(lend, args), **_each_tensor(lend, kwargs))
    for own, twin in pairs.values() if is_mutable else ():
        if (own.shape, own.stride()) != (twin.shape, twin.stride()):  # an output was resized
            _on_device(twin.clone(), into=own)
    return _each_tensor(lambda t: pairs[id(t)][0] if id(t) in pairs else _on_device(t), result)


def _kernel(op, name):
    if name in _VIEWS:
        return lambda *args, **kwargs: op.redispatch(_CPU_KEY, *args, **kwargs)
    on_cpu, is_mutable = _cpu_kernel(op), op._schema.is_mutable
    takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(
        ("_foreach", "fill", "masked_fill", "index_fill", "index_put", "_index_put")
    )

    def run(*args, **kwargs):
        indices = [each for each in args[1] if each is not None] if name in _INDEXING else ()

        def check(tensor):
            if any(tensor is each for each in indices):
                wait("indices from the host")
            elif tensor.ndim or not takes_scalars:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")

        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            raise RuntimeError(f"Expected a 'sim' device type for generator, in {op}")
        if name in _WAITING or any(each.dtype == torch.bool for each in indices):
            wait(name)
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        gpu.launches += not name.startswith("empty")
        return _run_on_host(on_cpu, args, kwargs, check, is_mutable)

    return run


def _cpu_kernel(op):
    def product(*factors, **scales):
        if len(dtypes := {each.dtype for each in factors}) > 1 or not dtypes <= {*_HALVES}:
            return op(*factors, **scales)
        return op(*(each.float() for each in factors), **scales).to(*dtypes)  # much faster

    def draw(*args, **kwargs):
        with _drawing_from(gpu.generator):
            return op(*args, **kwargs)

    if op in (aten._softmax.default, aten._log_softmax.default):  # only CUDA widens as it goes
        return lambda x, dim, widens: op(x.float() if widens else x, dim, False)
    if op == aten.remainder.Tensor:  # a number loses its wrapping on the way to Python
        return lambda x, divisor: op(x, torch.as_tensor(divisor))
    if op in _PRODUCTS:
        return product
    return draw if torch.Tag.nondeterministic_seeded in op.tags else op


@contextmanager
def _drawing_from(generator):
    own = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)


def _register_autocast():
    """CUDA's own lists, from the header that torch ships."""
    header = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    macros = header.read_text(encoding="utf-8")
    _FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    def casting(op, narrows):
        def cast(tensor):
            if tensor.is_cpu or tensor.dtype not in (torch.float32, *_HALVES):
                return tensor
            return tensor.to(torch.get_autocast_dtype("sim") if narrows else torch.float32)

        def run(*args, **kwargs):
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEY):
                return op(*_each_tensor(cast, args), **_each_tensor(cast, kwargs))

        return run

    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        listed = macros.split(f"#define AT_FORALL_{policy}(_)")[1].split("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            op = getattr(getattr(aten, name), overload or "default")
            _DEVICE_LIBRARY.impl(op, casting(op, "LOWER" in policy), "AutocastPrivateUse1")


def _register_collectives():
    """Each goes to gloo, on the same memory."""

    def through_gloo(op):
        def exchange(*args):
            result = op(*args)
            torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            return result

        def refuse(_):
            raise RuntimeError(f"Tensors of the host and of the device in one {op}")

        return lambda *args: _run_on_host(exchange, args, {}, refuse)

    for name in (
        *("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_"),
        *("alltoall_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"),
    ):
        op = getattr(torch.ops.c10d, name).default
        _COLLECTIVES.impl(op, through_gloo(op), "PrivateUse1", allow_override=True)


# Operators that CUDA fuses


class _Fused(torch.autograd.Function):
    """One launch, which keeps only its inputs for the backward pass, and its output if asked."""

    @staticmethod
    def forward(ctx, function, keeps_output, *inputs):
        if any(each is not None and each.is_cpu for each in inputs):
            raise RuntimeError("Expected all tensors to be on the same device, in a fused kernel")
        gpu.launches += 1
        ctx.function, ctx.count, ctx.draws = function, len(inputs), gpu.generator.clone_state()
        with _drawing_from(gpu.generator):
            output = _on_device(function(*_each_tensor(_on_host, inputs)))
        ctx.save_for_backward(*inputs, output if keeps_output else None)
        return output

    @staticmethod
    def backward(ctx, outer):
        gpu.launches += 1
        inputs = _each_tensor(_on_host, ctx.saved_tensors[: ctx.count])
        needed = zip(inputs, ctx.needs_input_grad[2:], strict=True)
        leaves = [each.requires_grad_() for each, is_needed in needed if is_needed]
        with torch.enable_grad(), _drawing_from(ctx.draws):
            ctx.function(*inputs).backward(_on_host(outer), inputs=leaves)
        gradients = _each_tensor(lambda each: each.grad, inputs)
        return None, None, *_each_tensor(_on_device, gradients)


def _is_traced(tensor):
    return isinstance(tensor, torch._subclasses.FakeTensor)


def _rms_norm(x, shape, weight=None, eps=None):
    op = aten.rms_norm.default
    if _is_traced(x) or weight is None or weight.dtype != x.dtype:
        return op.decompose(x, shape, weight, eps)
    return _Fused.apply(lambda x, weight: op(x, shape, weight, eps), False, x.contiguous(), weight)


def _attention(queries, keys, values, mask=None, dropout=0.0, is_causal=False, **options):
    op, inputs = aten.scaled_dot_product_attention.default, (queries, keys, values)
    if _is_traced(queries):
        kernel = "math"
    else:
        kernel = _attention_kernel(*inputs, mask, is_causal)
        if keys.shape[-2] > 1:  # for a single key, the kernel does not matter
            gpu.attention[kernel] += 1
    if kernel == "math":
        return op.decompose(*inputs, mask, dropout, is_causal, **options)

    def attend(*tensors):
        return op(*tensors, dropout, is_causal, **options).transpose(1, 2).contiguous()

    if mask is not None:  # so its gradient takes as much memory as all the scores would
        mask = mask.expand(*queries.shape[:3], keys.shape[2])
    return _Fused.apply(attend, True, *inputs, mask).transpose(1, 2)


def _attention_kernel(queries, keys, values, mask, is_causal):
    """By the rules in torch's transformers/sdp_utils_cpp.h and cuda/sdp_utils.cpp."""
    tensors = [queries, keys, values, *([] if mask is None else [mask])]
    if gpu.card == "mps":  # whose kernel has no backward pass
        return "math" if any(each.requires_grad for each in tensors) else "fused"
    if queries.ndim != 4 or any(each.stride(-1) != 1 for each in tensors):
        return "math"
    flags, head_width, is_ampere = torch.backends.cuda, queries.shape[3], gpu.card != "t4"
    is_plain = mask is None and not (is_causal and queries.shape[2] != keys.shape[2])
    suits_flash = is_ampere and is_plain and queries.dtype in _HALVES and head_width <= 256
    if suits_flash and flags.flash_sdp_enabled():
        return "flash"
    is_aligned = head_width * queries.dtype.itemsize % 16 == 0
    suits = is_aligned and queries.shape[:2] == keys.shape[:2]
    suits &= is_ampere or queries.dtype != torch.bfloat16
    return "efficient" if suits and flags.mem_efficient_sdp_enabled() else "math"
