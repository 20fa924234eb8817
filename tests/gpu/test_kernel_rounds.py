"""Whole rounds on the Triton kernels: in CUDA graphs, with adapters and experts, and when a kernel may not run."""

import sys

import pytest
import torch

from swarm.model.layers.frozen_linear import QuantizedExperts
from swarm.model.ops import gpu_kernels
from swarm.model.quantized.packed_weight import PackedStack
from swarm.worker.device_check import kernel_failures
from swarm.worker.serving.profiler import warm_up
from tests.support.kernel_cases import CUDA, kernels_must_pass, need_dtype, packed_weight  # noqa: F401
from tests.support.runner_rounds import CPU, Rounds, random_lora
from tests.support.stand_in_cuda.device import counting, properties, syncs

pytestmark = [pytest.mark.gpu, pytest.mark.triton]
with_kernels = pytest.mark.usefixtures("kernels_must_pass")


def checked():
    return {name for name, _ in gpu_kernels.failures}


@with_kernels
@pytest.mark.parametrize(
    ("family", "precision", "quantize", "changes"),
    [
        ("mistral", "fp32", None, {"blocks": 2}),
        ("qwen3", "bf16", "int8", {}),
        ("qwen2", "fp16", "int4", {}),
        ("gemma2", "fp32", None, {}),
        ("mixtral", "fp32", None, {"num_local_experts": 5}),
        ("qwen3_moe", "fp32", "int4", {}),
    ],
)
def test_one_graph_serves_rounds_with_other_drafts_and_contexts(family, precision, quantize, changes):
    need_dtype(torch.bfloat16 if precision == "bf16" else None)
    rounds = Rounds(3, CUDA, family, precision, quantize, **changes)
    rounds.run([45, 13, 1])
    for counts in ([1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 2, 1], [4], [1, 2]):
        rounds.run(counts)
    assert rounds.runner.graphs.replays == 3
    assert "experts" in checked() or "num_experts_per_tok" not in rounds.span.meta_model.config


@with_kernels
@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj"]),
        ("phi3", ["self_attn.qkv_proj", "mlp.down_proj"]),
    ],
)
def test_one_graph_serves_adapters_that_it_was_not_captured_with(family, names):
    rounds = Rounds(4, CUDA, family)
    first, second, third = (random_lora(rounds.span, names, rank, rank) for rank in (4, 16, 7))
    narrow = random_lora(rounds.span, names[1:], 2, 0)
    rounds.adapters = [first, None, random_lora(rounds.span, names, 20, 0), first]
    rounds.run([17, 2, 1, 3])
    rounds.restart([first, None, second, third])
    for _ in range(3):
        rounds.run([1, 1, 1])
    rounds.restart([third, narrow, None, third])
    rounds.run([1, 1, 1, 1])
    assert rounds.runner.graphs.replays == 1


@with_kernels
def test_a_graph_serves_a_context_that_is_far_longer_than_at_its_capture():
    rounds = Rounds(2, CUDA)
    for _ in range(3):
        rounds.run([1, 1])
    rounds.prefill_in_pytorch(2500)
    rounds.run([1, 1])
    assert rounds.runner.graphs.replays == 1


@with_kernels
def test_two_loras_on_one_layer_go_through_pytorch():
    rounds = Rounds(2, CUDA)
    rounds.adapters = [random_lora(rounds.span, ["self_attn.v_proj"] * repeats, 3, 0) for repeats in (1, 2)]
    for _ in range(4):
        rounds.run([1, 1])
    assert rounds.runner.graphs.replays == 0


@with_kernels
@pytest.mark.parametrize("form", ["act-order", "nvfp4", "fp8-blocks"])
def test_experts_of_a_quantized_checkpoint(form):
    """Each expert's gate and up matrices are stored apart, with scales of their own."""
    rounds = Rounds(1, CUDA, "mixtral", num_local_experts=3, intermediate_size=64)
    for name, pieces in (("gate_up_proj", 2), ("down_proj", 1)):
        stack = PackedStack([[packed_weight(form, 64, 64) for _ in range(pieces)] for _ in range(3)])
        for span, device in ((rounds.span, CUDA), (rounds.reference, CPU)):
            experts = span.meta_model.blocks[0].mlp.experts
            del experts._parameters[name]
            setattr(experts, name, QuantizedExperts(stack, device, torch.float32, None))
            span.meta_model.config._experts_implementation = "eager"
    known = len(gpu_kernels.failures)
    rounds.run([30])
    assert any(name == "experts" for name, _ in list(gpu_kernels.failures)[known:])


@with_kernels
@pytest.mark.stand_in
def test_launches_do_not_grow_with_adapters_and_no_weight_is_widened():
    rounds = Rounds(4, CUDA, "mixtral", "fp16", "int8", num_local_experts=4)
    rounds.runner.graphs = None
    adapters = [random_lora(rounds.span, ["self_attn.q_proj"], 4, seed) for seed in range(4)]
    launches = []
    for own in (adapters, adapters, adapters[:1] * 4):
        rounds.restart(own)
        inputs = rounds.inputs([1] * 4)
        with torch.inference_mode(), counting() as counts:
            rounds.runner.run(rounds.blocks, inputs)
        launches.append(counts["launches"])
    assert launches[1] == launches[2]
    assert counts["launch:triton_multiply"] == 6 and counts["launch:mm"] == 1  # The one is the router's.
    assert not syncs(counts)


@pytest.fixture
def fresh_checks(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "failures", {})
    gpu_kernels.obstacle.cache_clear()
    gpu_kernels.has_tensor_cores.cache_clear()
    yield
    gpu_kernels.obstacle.cache_clear()
    gpu_kernels.has_tensor_cores.cache_clear()


@pytest.mark.stand_in
@pytest.mark.parametrize("fault", ["does not compile", "is wrong"])
def test_kernels_that_fail_their_checks_change_no_result(fresh_checks, monkeypatch, caplog, fault):
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def faulty_launch(kernel, *arguments, grid, **options):
        if fault == "does not compile":
            raise RuntimeError("ptxas failed")
        launch(kernel, *arguments, grid=(max(1, grid[0] // 2), *grid[1:]), **options)  # Half of the work is left out.

    monkeypatch.setattr(InterpretedFunction, "run", faulty_launch)
    monkeypatch.setattr(properties, "multi_processor_count", 1)
    for family in ("qwen3", "mixtral"):
        rounds = Rounds(2, CUDA, family, quantize="int8")
        rounds.adapters[0] = random_lora(rounds.span, ["self_attn.q_proj"], 4, 0)
        rounds.run([5, 3])
    report = kernel_failures(CUDA, "fp32")
    assert len(report) == 8 and all(report.values()) and all(gpu_kernels.failures.values())
    assert "attention runs without its GPU kernel" in caplog.text


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("capability", "precision", "has_triton", "setting", "obstacle"),
    [
        ((7, 5), "fp16", True, "", ""),
        ((7, 5), "bf16", True, "", "no bfloat16"),
        ((7, 0), "fp16", True, "", "below 7.5"),
        ((9, 0), "bf16", False, "", "not installed"),
        ((9, 0), "bf16", True, "none", "SWARM_KERNELS"),
    ],
)
def test_what_a_machine_lacks(fresh_checks, monkeypatch, capability, precision, has_triton, setting, obstacle):
    monkeypatch.setattr(properties, "major", capability[0])
    monkeypatch.setattr(properties, "minor", capability[1])
    monkeypatch.setattr(properties, "multi_processor_count", 1)
    monkeypatch.setenv("SWARM_KERNELS", setting)
    if not has_triton:
        monkeypatch.setitem(sys.modules, "triton", None)
    rounds = Rounds(2, CUDA, "llama", precision, "int8")
    with counting() as counts:
        rounds.run([34, 1])
        rounds.run([1, 1])
    assert obstacle in gpu_kernels.obstacle(CUDA, rounds.span.dtype) and not any(gpu_kernels.failures.values())
    assert bool(counts["launch:triton_attend"]) == bool(counts["launch:triton_multiply"]) == (not obstacle)


@with_kernels
def test_warming_up_leaves_no_check_for_the_first_round(fresh_checks):
    rounds = Rounds(2, CUDA, "mixtral", num_local_experts=2)
    warm_up(rounds.span, rounds.runner, rounds.blocks)
    known = set(gpu_kernels.failures)
    assert "experts" in checked() and rounds.runner.pool.used == 0
    rounds.run([3, 1])
    assert set(gpu_kernels.failures) == known
