"""A CUDA kernel for every ATen operator that has a CPU kernel. Each runs that kernel on the same memory."""

import ctypes
import functools

import torch
from torch import Tensor

from tests.support.stand_in_cuda import device, hooks

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CPU = 1
_DLPACK_CUDA = 2
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.

_NO_LAUNCH = {"empty", "empty_strided", "_local_scalar_dense"}
_READS_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READS_VALUES |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_TAKES_HOST_INDICES = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm"}
_SPARSE_ACCESSORS = ["_indices", "_values", "_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_"]


def _relabelled(tensor, dlpack_device):
    """Return a tensor on the same memory that claims another device."""
    capsule = torch._C._to_dlpack(tensor)
    device_field = _capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(device_field)[:] = [dlpack_device, 0]
    return torch._C._from_dlpack(capsule)


def on_host(tensor):
    return _relabelled(tensor, _DLPACK_CPU) if tensor.is_cuda else tensor


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


class _Call:
    """One call of an operator, with its arguments moved to the CPU."""

    def __init__(self, operator, arguments, options):
        self._operator = operator
        self._originals = {}  # by the id of the CPU tensor that stands for each
        self.host_tensors = []  # These arguments were on the CPU to begin with.
        self.arguments = self._lower(arguments)
        self.options = {name: self._lower(value) for name, value in options.items()}

    def _lower(self, value):
        if isinstance(value, Tensor):
            lowered = on_host(value)
            self._originals[id(lowered)] = value
            if lowered is value:
                self.host_tensors.append(value)
            return lowered
        if isinstance(value, list | tuple):
            return [self._lower(item) for item in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return _CPU if isinstance(value, torch.device) else value

    def run(self):
        return self._operator(*self.arguments, **self.options)

    def repeat(self, first_result):
        for kept, new in zip(_tensors_in(first_result), _tensors_in(self.run()), strict=True):
            if kept is not new:
                kept.copy_(new)

    def lift(self, result):
        if isinstance(result, list | tuple):
            return type(result)(self.lift(item) for item in result)
        if not isinstance(result, Tensor):
            return result
        original = self._originals.get(id(result))
        if original is None:
            return _relabelled(result, _DLPACK_CUDA)
        if original.shape != result.shape:  # The operator resized its `out`.
            _point_at(original, result)
        return original

    def make_outputs_resizable(self):
        """Memory that came through DLPack cannot grow."""
        out = self.options.get("out")
        if isinstance(out, Tensor) and not out.numel():
            self.options["out"] = torch.empty(out.shape, dtype=out.dtype)
            self._originals[id(self.options["out"])] = self._originals.pop(id(out))


def _point_at(tensor, host_tensor):
    aten.set_.source_Tensor.redispatch(_CPU_KEYS, tensor, _relabelled(host_tensor, _DLPACK_CUDA))


def _check_host_argument(name, tensor, arguments):
    """CUDA kernels take scalars from the CPU, and indexing uploads its indices. Anything else is an error."""
    is_first = tensor is arguments[0]
    if name in _TAKES_HOST_INDICES and not is_first:
        is_index = any(tensor is index for index in arguments[1])
        if is_index or not tensor.ndim:
            _count_transfer("upload", tensor.nbytes, is_blocking=True)
            return
    if tensor.ndim or (is_first and name.endswith("_")):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")


def _is_large_and_all_ones(matrix):
    """A worker measures its peak speed on such matrices, whose product would take a CPU many seconds."""
    return matrix.numel() >= 1 << 24 and bool(matrix.eq(1).all())


def _in_fp32(product):
    """Tensor cores accumulate in fp32, and most CPUs multiply 16-bit matrices very slowly."""

    def multiply(*matrices, **options):
        if product is aten.mm.default and all(map(_is_large_and_all_ones, matrices)):
            return torch.full((len(matrices[0]), matrices[1].shape[1]), len(matrices[1]), dtype=matrices[0].dtype)
        dtypes = {matrix.dtype for matrix in matrices}
        if dtypes not in ({torch.float16}, {torch.bfloat16}):
            return product(*matrices, **options)
        return product(*(matrix.float() for matrix in matrices), **options).to(*dtypes)

    return multiply


def _histogram(values, *arguments, **options):
    """Unlike the CPU's kernel, a GPU's takes integers."""
    return aten.histc.default(values.double(), *arguments, **options).to(values.dtype)


def _kernel(operator):
    schema = operator._schema
    name = schema.name.removeprefix("aten::")
    tensor_positions = [index for index, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]
    usual = _in_fp32(operator) if name in _PRODUCTS and not schema.overload_name else operator
    if operator is aten.histc.default:
        usual = _histogram

    def run(*arguments, **options):
        # A wrapped number arrives as a Python number, which only overload resolution wraps again.
        has_number = any(isinstance(arguments[i], int | float) for i in tensor_positions if i < len(arguments))
        call = _Call(operator.overloadpacket if has_number else usual, arguments, options)
        for tensor in call.host_tensors:
            _check_host_argument(name, tensor, arguments)
        has_mask = name in _TAKES_HOST_INDICES and any(i.dtype == torch.bool for i in _tensors_in(arguments[1]))
        if name in _READS_VALUES or has_mask:
            device.sync("blocking_reads")
        call.make_outputs_resizable()
        result = call.run()
        if name not in _NO_LAUNCH:
            device.launch(name, functools.partial(call.repeat, result))
        return call.lift(result)

    return run


def _count_transfer(direction, size, is_blocking):
    device.count(f"{direction}s")
    device.count(f"{direction}_bytes", size)
    if is_blocking:
        device.sync("blocking_uploads" if direction == "upload" else "blocking_reads")


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    copy = functools.partial(on_host(target).copy_, on_host(source))
    if target.is_cuda and source.is_cuda:
        if target.dtype != source.dtype:
            device.count("casts")
        device.launch("copy_", copy)
        copy()
    elif target.is_cuda:
        # The driver stages a small pageable source and returns. It waits for the stream to take a larger one.
        is_queued = hooks.is_pinned(source.data_ptr()) or source.nbytes <= 64 << 10
        _count_transfer("upload", target.nbytes, is_blocking=not (non_blocking and is_queued))
        device.finish_downloads()  # The source may be the target of one.
        copy()
    elif non_blocking and hooks.is_pinned(target.data_ptr()):
        _count_transfer("download", target.nbytes, is_blocking=False)
        device.start_download(target, on_host(source))
    else:
        _count_transfer("download", target.nbytes, is_blocking=True)
        copy()
    return target


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _point_at(tensor, on_host(tensor).clone().resize_(size))
    return tensor


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused kernel, as on a GPU. For a device that it does not know, PyTorch would decompose attention."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if dropout_p:
        unfused = aten._scaled_dot_product_attention_math
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]


def _add_sparse(dense, sparse, alpha=1):
    return dense.index_add_(0, sparse._indices()[0], sparse._values(), alpha=alpha)


def _cpu_operators():
    names = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    names.add("aten::_fused_rms_norm")  # It is composite on the CPU, and one kernel on a GPU.
    for full_name in names:
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and hasattr(aten, name):
            yield getattr(getattr(aten, name), overload or "default")


def _touches_no_values(operator):
    is_view = any(result.alias_info and not result.alias_info.is_write for result in operator._schema.returns)
    return is_view or operator.overloadpacket in (aten.set_, aten.is_set_to)


def install():
    attention = aten.scaled_dot_product_attention.default
    kernels = {aten.copy_.default: _copy, aten.resize_.default: _resize, attention: _attention}
    for operator in set(_cpu_operators()) - kernels.keys():
        if _touches_no_values(operator):
            kernels[operator] = functools.partial(operator.redispatch, _CPU_KEYS)
        else:
            kernels[operator] = _kernel(operator)
    for operator, kernel in kernels.items():
        _library.impl(operator, kernel, "CUDA")
    _library.impl(attention, _attention, "AutogradCUDA")

    # These are what the sparse gradient of an embedding needs.
    sparse_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
    for name in [*_SPARSE_ACCESSORS, "_sparse_coo_tensor_with_dims_and_tensors"]:
        _library.impl(name, functools.partial(getattr(aten, name).default.redispatch, sparse_keys), "SparseCUDA")
    _library.impl("add_.Tensor", _add_sparse, "SparseCUDA")
