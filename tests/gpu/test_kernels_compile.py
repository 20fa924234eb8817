"""The Triton kernels compile to machine code for every generation of cards, and fit into its shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import stand_in_cuda

KERNELS = {"_store", "_attend", "_merge", "_rms_norm", "_silu_and_multiply", "_rotate", "_shrink", "_expand"}
KERNELS |= {"_choose", "_multiply"}
# Each has the KiB of shared memory that a program may take. The forms of weights are dealt out, as each takes seconds.
CARDS = {
    "T4": ("7.5", 64, "fp16", ["int4", "fp8", "int8-experts"]),
    "A100": ("8.0", 163, "bf16", ["int8", "fp8-blocks", "experts"]),
    "A10": ("8.6", 99, "fp32", ["act-order", "nf4"]),
    "L4": ("8.9", 99, "fp16", ["gptq4", "e5m2"]),
    "H100": ("9.0", 227, "bf16", ["int4", "fp8-blocks-experts"]),
    "B200": ("10.0", 227, "bf16", ["nvfp4", "int4-experts"]),
    "RTX 5090": ("12.0", 99, "bf16", ["mxfp4", "experts"]),
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles(card, request):
    stand_in_cuda.require(with_triton=True)
    capability, shared_kib, precision, forms = CARDS[card]
    command = [sys.executable, "-m", "tests.support.compile_kernels", capability, precision, *forms]
    cache = {"TRITON_CACHE_DIR": str(stand_in_cuda.TRITON.with_name("triton-cache"))}
    environment = os.environ | stand_in_cuda.environment() | cache
    result = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert all(kernel["bytes"] and kernel["shared"] <= shared_kib << 10 for kernel in kernels), kernels
    products = [kernel for kernel in kernels if kernel["name"] == "_multiply"]
    has_tensor_cores = precision != "fp32" and capability != "7.5"
    assert len(products) == len(forms) * (1 + has_tensor_cores)
    assert all(kernel["has_mma"] for kernel in products) or not has_tensor_cores
