"""Matrices in every quantized form, and the state that the tests of the GPU kernels share."""

import pytest
import torch

from swarm.model.layers.frozen_linear import FrozenLinear, PackedLinear
from swarm.model.ops import gpu_kernels
from swarm.model.quantized.packed_weight import PackedWeight, pack_codes
from tests.support import stand_in_cuda
from tests.support.no_skips import skip_for_hardware
from tests.support.stand_in_cuda.device import properties

CUDA = torch.device("cuda", 0)
PACKED_FORMS = ["gptq4", "act-order", "2-bit", "uint8", "int8-zeros"]
PACKED_FORMS += ["fp8", "fp8-blocks", "e5m2", "nf4", "nvfp4", "mxfp4"]
FORMS = ["int8", "int4", *PACKED_FORMS]


@pytest.fixture
def kernels_must_pass(monkeypatch):
    """A kernel that fails its check leaves its work to PyTorch, so a test of it would pass without this."""
    if stand_in_cuda.is_active():
        monkeypatch.setattr(properties, "multi_processor_count", 2)  # Every program takes the interpreter's time.
    elif obstacle := gpu_kernels.obstacle(CUDA, torch.float16):
        skip_for_hardware(f"a GPU that runs Triton's kernels: {obstacle}")
    yield
    assert gpu_kernels.failures and not any(gpu_kernels.failures.values()), gpu_kernels.failures


def need_dtype(dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        skip_for_hardware("a GPU with bf16")


def packed_weight(form, outputs, inputs):
    """Return random weights of about 0.1 in the form of a quantized checkpoint."""
    shape = (outputs, inputs)

    def scales(block, size=0.02):
        return size * (0.5 + torch.rand(-(-outputs // block[0]), -(-inputs // block[1])))

    def codes(bits):
        return pack_codes(torch.randint(1 << bits, shape), bits)

    if form in ("gptq4", "act-order"):
        grid = scales((1, 32)).half()
        groups = (torch.randperm(inputs) // 32).int() if form == "act-order" else None
        return PackedWeight(shape, codes(4), 4, grid, (1, 32), torch.randint(16, grid.shape).byte(), groups=groups)
    if form == "2-bit":
        return PackedWeight(shape, codes(2), 2, scales((1, 16), 0.1).bfloat16(), (1, 16), 2)
    if form == "uint8":
        return PackedWeight(shape, codes(8), 8, scales((1, 64), 0.001), (1, 64), 128)
    if form == "int8-zeros":
        zeros = torch.randint(-9, 9, (outputs, 1)).char()
        return PackedWeight(shape, codes(8).view(torch.int8), 8, scales((1, inputs), 0.001), (1, inputs), zeros)
    if form in ("fp8", "fp8-blocks", "e5m2"):
        block = (16, 32) if form == "fp8-blocks" else shape
        kind = torch.float8_e5m2 if form == "e5m2" else torch.float8_e4m3fn
        # Some rows are so small that most of their values are subnormal.
        values = torch.randn(shape) * torch.tensor([5, 0.005]).repeat(outputs)[:outputs, None]
        return PackedWeight(shape, values.to(kind), 8, scales(block), block)
    table = torch.randn(16)
    if form == "nvfp4":
        grid = scales((1, 16), 30).to(torch.float8_e4m3fn)
        return PackedWeight(shape, codes(4), 4, grid, (1, 16), table=table, divisor=200 + 200 * torch.rand(1).item())
    grid = scales((1, 32), 0.1)
    if form == "mxfp4":
        grid = torch.randint(122, 126, grid.shape).byte()
    return PackedWeight(shape, codes(4), 4, grid, (1, 32), table=table)


def matrix_on(device, dtype, form, outputs, inputs, has_bias=False):
    """Return the same matrix at every call."""
    torch.manual_seed(0)
    bias = torch.randn(outputs) if has_bias else None
    if form in PACKED_FORMS:
        return PackedLinear([packed_weight(form, outputs, inputs)], bias, device, dtype)
    return FrozenLinear.of(0.1 * torch.randn(outputs, inputs), bias, device, dtype, form)
