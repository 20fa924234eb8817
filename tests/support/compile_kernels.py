"""Compiles the Triton kernels down to machine code with no GPU, at the sizes of an 8B Llama. It runs on the stand-in.

python -m tests.support.stand_in_cuda python -m tests.support.compile_kernels 8.0 bf16 [FORM ...]
It prints a line of JSON for each compiled kernel.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch

from swarm.model.common import DTYPES
from swarm.model.ops import elementwise, gpu_attention, gpu_kernels, gpu_sampling, int8_kv, linear, lora
from swarm.model.ops.experts import ExpertMatrices, route
from swarm.model.ops.matrix_form import dense_matrix
from tests.support import stand_in_cuda
from tests.support.kernel_cases import CUDA, matrix_on
from tests.support.stand_in_cuda.device import properties

TENSOR_CORES = re.compile(r"mma\.sync|wgmma\.mma|tcgen05\.mma")


def compile_in_place_of_launching(architecture):
    sys.path.append(str(stand_in_cuda.TRITON))
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def launcher(function, grid):
        def compile_only(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            compiled[kernel.hash] = kernel

        return compile_only

    triton.JITFunction.__getitem__ = launcher
    return compiled


def use_kernels(dtype, forms):
    """Nothing is computed, so each check fails, but only after it has launched all of its variants."""
    x = torch.zeros(1, 4096, device=CUDA, dtype=dtype)
    pool = x.new_zeros(1, 16, 2, 8, 128)
    gpu_kernels._TOLERANCES[dtype] = torch.inf
    gpu_attention.tile_sizes(pool, 32)
    if (properties.major, properties.minor) == (8, 0):  # Each variant takes seconds, so one card has this one.
        gpu_attention.tile_sizes(int8_kv.quantize(pool), 32, dtype)
    if not gpu_kernels.has_tensor_cores(CUDA, dtype):  # Large heads in a large group take the most shared memory there.
        gpu_attention.tile_sizes(x.new_zeros(1, 16, 2, 1, 256), 32)
    elementwise.rms_norm(x, x[0], 1e-5)
    elementwise.silu_and_multiply(x)
    elementwise.rotate(x, x[:, :128], x[:, :128], 16, (x[0, :128], x[0, :128], 1e-5))
    lora.has_kernel(CUDA, dtype)
    gpu_kernels._TOLERANCES[torch.float32] = torch.inf
    gpu_sampling.has_kernel(CUDA, 128_256)
    for form in forms:
        if form.endswith("experts"):
            kind = form.removesuffix("experts").rstrip("-")
            if kind:
                matrix = matrix_on(CUDA, dtype, kind, 128, 4096).gpu_pieces[0].for_kernel
            else:
                matrix = dense_matrix(x.new_zeros(128, 4096))
            routing = route(torch.zeros(1, 2, device=CUDA), 8)
            for tile_rows in linear.tile_heights(x):
                ExpertMatrices.of([[matrix]] * 8).multiply(x, routing, None, tile_rows)
        else:
            matrix = matrix_on(CUDA, dtype, form, 128, 4096, has_bias=True)
            linear.multiply(matrix.gpu_pieces, x, matrix.bias, x[:, :128])


def main():
    capability, precision, *forms = sys.argv[1:]
    properties.major, properties.minor = map(int, capability.split("."))
    compiled = compile_in_place_of_launching(10 * properties.major + properties.minor)
    use_kernels(DTYPES[precision], forms)
    for kernel in compiled.values():
        record = {"name": kernel.name, "shared": kernel.metadata.shared, "bytes": len(kernel.asm["cubin"])}
        print(json.dumps(record | {"has_mma": bool(TENSOR_CORES.search(kernel.asm["ptx"]))}))
    sys.exit("\n".join(f"{name}: {why}" for (name, _), why in gpu_kernels.failures.items() if why) or 0)


if __name__ == "__main__":
    main()
