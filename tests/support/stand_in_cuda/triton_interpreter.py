"""Runs Triton's kernels on the stand-in by Triton's own interpreter. Each is one launch, and a graph can hold it."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.stand_in_cuda import device
from tests.support.stand_in_cuda.kernels import on_host

_run = InterpretedFunction.run
_cast = InterpreterBuilder.cast_impl
_dot = InterpreterBuilder.create_dot
_patch_tensor = interpreter._patch_lang_tensor


def _lower(value):
    if not isinstance(value, Tensor):
        return value
    if not value.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return on_host(value)


def _launch(kernel, *arguments, **options):
    lowered = [_lower(value) for value in arguments]

    def run():
        with np.errstate(all="ignore"):
            _run(kernel, *lowered, **options)

    run()
    device.launch(f"triton{kernel.__name__}", run)


def _widened(handle):
    """NumPy has no bf16, so the interpreter keeps its bits as integers, and would compute with those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast_with_rounding(builder, source, target_type):
    source = _widened(source)
    if target_type.scalar != tl.bfloat16:
        return _cast(builder, source, target_type)
    bits = source.data.astype(np.float32).view(np.uint32)
    return TensorHandle((bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16), tl.bfloat16)


def _patch_tensor_for_numpy_2(tensor, scope):
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def install():
    InterpretedFunction.run = _launch
    InterpreterBuilder.cast_impl = _cast_with_rounding
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: _dot(builder, _widened(a), _widened(b), *rest)
    interpreter._patch_lang_tensor = _patch_tensor_for_numpy_2
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # It asserts only when debugging.
    # The tensors lie in host memory already, and a kernel may hold their addresses.
    interpreter.GridExecutor._init_args_hst = lambda _, arguments, options: (arguments, options)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # The interpreter patches the language anew for each call of a kernel's helper, which takes most of its time.
    patch_once = functools.cache(interpreter._patch_lang)
    interpreter._patch_lang = lambda function: patch_once(function) and interpreter._LangPatchScope()
