"""Weights rounded once a step, in 16 bits and in fp8, against autocast and torchao's own layer."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.float8 import CastConfig, Float8LinearConfig, ScalingType
from torchao.float8.float8_linear import Float8Linear

from swarm.errors import InputError
from swarm.model.layers import grad_accum_linear
from swarm.model.layers.float8_linear import Float8Products
from swarm.model.layers.grad_accum_linear import WeightGradients, accumulate_in_place
from swarm.model.training import head, profiler, stage, vocabulary
from swarm.scheduling.decisions import SchedulerConfig
from swarm.scheduling.sketches import default_tolerance
from swarm.scheduling.training.planning.cost_model import parameter_bytes
from swarm.scheduling.training.worker.interfaces import Bucket
from swarm.settings import Optimizer, parse_settings
from swarm.wire import swarm_pb2 as pb
from swarm.wire.capabilities import MissingCapability, settings_for
from swarm.wire.int8_codec import decode_int8, encode_int8
from swarm.worker.device import find_device
from swarm.worker.training.activation_budget import ActivationBudget, Place
from swarm.worker.training.state.error_feedback import decode_on
from swarm.worker.training.state.optimizers import step
from tests.support.engines import engine_of
from tests.support.no_skips import skip_for_hardware
from tests.support.reference_trainer import load, make_settings
from tests.support.tiny_models import tiny_config
from tests.unit.test_stage import run_microbatch

UPDATE = pb.Update(progress=pb.Progress(updates=1), lr=0.01, gradient_scale=1.0)
TIED = {"tie_word_embeddings": True}


class WeightReads(TorchDispatchMode):
    """Counts the operators that read one of an engine's fp32 matrices, other than lookups and the small routers."""

    def __init__(self, engine):
        super().__init__()
        named = [each for group in engine.parameters.groups.values() for each in group.parameters.items()]
        self.addresses = {each.data_ptr() for name, each in named if each.ndim > 1 and ".gate." not in name}
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_read = not function.is_view and "embedding" not in str(function)
        dense = [each for each in args if isinstance(each, torch.Tensor) and not each.is_sparse]
        if is_read and any(each.data_ptr() in self.addresses for each in dense):
            self.count += 1
        return function(*args, **kwargs or {})


def named_gradients(engine):
    """Return each parameter's gradient, summed over the groups that have it."""
    gradients = {}
    for group in engine.parameters.groups.values():
        for name, parameter in group.parameters.items():
            gradients[name] = gradients.get(name, 0) + parameter.grad
    return gradients


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("family", "changes", "precision"), [("llama", TIED, "bf16"), ("mixtral", {}, "bf16"), ("gpt2", {}, "fp8")]
)
def test_weights_are_rounded_once_a_step(tmp_path, family, changes, precision):
    settings = make_settings(tmp_path, family, changes)
    engine = engine_of(settings, precision=precision)
    store = engine.parameters
    before = run_microbatch(engine)[2]
    store.apply(list(store.groups), UPDATE)
    with WeightReads(engine) as first:
        after = run_microbatch(engine)[2]
    with WeightReads(engine) as second:
        run_microbatch(engine)
    assert first.count > 0 and second.count == 0

    joiner = engine_of(settings, precision=precision)
    for group in store.groups:
        joiner.parameters.put_state(Bucket(group, 0, 1), store.copy_state(Bucket(group, 0, 1)))
    with WeightReads(joiner):  # The CPU's fp8 product rounds differently under a dispatch mode.
        assert torch.equal(run_microbatch(joiner)[2], after)
    assert not torch.equal(before, after)


@pytest.mark.parametrize(("family", "changes"), [("llama", TIED), ("gpt2", {})])
def test_bf16_gradients_are_those_of_autocast(tmp_path, family, changes):
    settings = make_settings(tmp_path, family, changes)
    engine = engine_of(settings, precision="bf16")
    run_microbatch(engine)
    model = load(settings["model"])
    ids = torch.arange(32).view(2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids, num_items_in_batch=1).loss
    loss.backward()
    gradients = named_gradients(engine)
    tolerance = 1e-3 if family == "llama" else 0.05  # Our layer rounds once more where it adds a bias.
    for name, parameter in model.named_parameters():
        assert relative_error(gradients[name], parameter.grad) < tolerance, name


def test_a_card_that_widens_its_products_adds_them_in_place(tmp_path, monkeypatch):
    settings = make_settings(tmp_path, "gpt2")
    expected = run_microbatch(engine_of(settings, precision="bf16"))[2]
    calls = []

    def addmm(summand, left, right, *, out_dtype, out):
        calls.append((summand is out, left.dtype, out_dtype))
        out.addmm_(left.to(out_dtype), right.to(out_dtype))

    monkeypatch.setattr(grad_accum_linear, "_can_add_widening", lambda *_: True)
    monkeypatch.setattr(torch, "addmm", addmm)
    assert relative_error(run_microbatch(engine_of(settings, precision="bf16"))[2], expected) < 0.005
    assert set(calls) == {(True, torch.bfloat16, torch.float32)}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gpu_adds_a_weight_gradient_to_what_is_there(dtype):
    left = torch.randn(21, 48).to(dtype)
    right = torch.randn(21, 40).to(dtype)
    accumulator = torch.ones(48, 40, device="cuda")
    grad_accum_linear._add_weight_gradient(accumulator, left.cuda(), right.cuda())
    assert relative_error(accumulator.cpu(), 1 + left.float().T @ right.float()) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_a_gpu_clips_within_its_fused_update(name):
    settings = Optimizer(name=name, eps=1.0)  # With a small eps, AdamW's first step ignores the gradient's scale.
    update = pb.Update(progress=pb.Progress(updates=1), lr=0.1, gradient_scale=0.3)
    results = []
    for device in ("cpu", "cuda"):
        weights, *slots = (torch.zeros(256, device=device) for _ in range(1 + len(settings.slots)))
        step(weights, slots, torch.linspace(-1, 1, 256).to(device), update, settings)
        results.append(weights.cpu())
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_gpu_decodes_eight_bits_as_the_host_does():
    encoded = encode_int8(torch.randn(3, 700))
    decoded = decode_on(torch.device("cuda"), encoded)
    assert decoded.is_cuda and torch.equal(decoded.cpu(), decode_int8(encoded))


@pytest.mark.parametrize(
    ("precision", "offload", "expected"), [("fp32", "", 20), ("bf16", "", 22), ("fp8", "", 22), ("fp8", "host", 8)]
)
def test_the_copies_are_counted(tmp_path, precision, offload, expected):
    settings = parse_settings(make_settings(tmp_path))
    assert parameter_bytes(settings, precision, offload, is_cpu=False).on_device(1) == expected


def test_the_profile_runs_the_head_in_the_chunks_of_the_whole_vocabulary(monkeypatch):
    shapes = set()
    summed_loss = vocabulary._summed_loss
    monkeypatch.setattr(vocabulary, "_summed_loss", lambda *args: shapes.add(args[0].shape) or summed_loss(*args))
    monkeypatch.setattr(profiler, "_SMALL_VOCABULARY", 32)
    monkeypatch.setitem(head.MAX_LOGITS, "cpu", 4 * 128)
    profiler.measure(tiny_config(), 1, 17, torch.device("cpu"), stage.StageOptions(), runs=1)
    assert shapes == {(4, 32)}


@pytest.mark.parametrize(("block_seconds", "place"), [(1e-6, Place.NOWHERE), (1e-2, Place.HOST)])
def test_activations_go_to_the_host_only_if_that_beats_recomputing(tmp_path, block_seconds, place):
    engine = engine_of(make_settings(tmp_path))
    gpu = replace(find_device(kind="cpu"), torch=torch.device("cuda"), memory=1 << 20, host_memory=1 << 40)
    profile = pb.Profile(
        block_seconds=[block_seconds] * 4, block_activation_bytes=[1 << 20] * 4, tokens=1, forward_share=0.3
    )
    partition = pb.Partition(bounds=[0, 2, 4], precision="bf16")
    budget = ActivationBudget(engine._context, gpu, profile, engine.parameters)
    budget.note_stages(partition, [(0, 2)], stage.StageOptions("bf16"))
    assert budget.reserve(partition, 0, 8).place is place


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_fp8_layer_is_torchaos(device):
    if device == "cuda" and not find_device(kind="cuda").has_fp8:
        skip_for_hardware("a GPU with fp8")
    torch.manual_seed(0)
    layer = torch.nn.Linear(32, 48, bias=False, device=device)
    layer.weight.data = layer.weight.data.bfloat16().float()
    config = Float8LinearConfig(
        emulate=True,
        cast_config_input_for_grad_weight=CastConfig(ScalingType.DISABLED),
        cast_config_grad_output_for_grad_weight=CastConfig(ScalingType.DISABLED, target_dtype=torch.float8_e5m2),
    )
    plain = copy.deepcopy(layer)
    reference = Float8Linear.from_float(copy.deepcopy(layer), config)
    layer.weight.grad = torch.zeros_like(layer.weight)
    accumulate_in_place(layer, Float8Products(layer.weight, False, False), WeightGradients())
    x = torch.randn(3, 7, 32).to(device, torch.bfloat16)
    gradient = torch.randn(3, 7, 48).to(device, torch.bfloat16)

    def run(module):
        inputs = x.clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            output = module(inputs)
        output.backward(gradient)
        return output.float(), inputs.grad.float(), module.weight.grad

    ours = run(layer)
    for actual, expected in zip(ours, run(reference), strict=True):
        assert relative_error(actual, expected) < 0.006
    assert relative_error(ours[0], run(plain)[0]) > 0.02


def test_fp8_is_near_bf16_counts_once_and_ignores_the_layout(tmp_path):
    settings = make_settings(tmp_path, "llama", {"pad_token_id": None})  # The norms blow up a zero embedding.
    engine = engine_of(settings, precision="fp8")
    once = run_microbatch(engine)[2]
    assert 0.02 < relative_error(once, run_microbatch(engine_of(settings, precision="bf16"))[2]) < 0.2
    assert torch.equal(run_microbatch(engine, add=False)[2], once)
    other = engine_of(settings, precision="fp8", bounds=[0, 1, 4], offload="host", recompute=True)
    run_microbatch(other)
    torch.testing.assert_close(named_gradients(other), named_gradients(engine), rtol=0, atol=0)


def test_fp8_leaves_the_head_and_odd_sizes_in_bf16(tmp_path):
    settings = make_settings(tmp_path, "llama", {"intermediate_size": 40})
    engine = engine_of(settings, precision="fp8")
    names = {id(parameter): name for name, parameter in engine.parameters.groups[1].parameters.items()}
    quantized = [each for each in engine._stages[1].model._rounded if isinstance(each, Float8Products)]
    assert {names[id(each.weight)].split(".")[-2] for each in quantized} == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_fp8_is_refused_where_it_cannot_run(tmp_path, monkeypatch):
    values = make_settings(tmp_path, precision="fp8") | {"device": "auto"}
    with pytest.raises(MissingCapability, match="fp8"):
        settings_for([], parse_settings(values))
    for changes, message in (({"device": "cpu"}, "compute capability 8.9"), ({"lora": True}, "with lora, use bf16")):
        with pytest.raises(InputError, match=message):
            parse_settings(values | changes)
    cpu = find_device(kind="cpu")
    with pytest.raises(InputError, match="this is a cpu"):
        cpu.require("fp8")
    gpu = replace(cpu, torch=torch.device("cuda"), name="card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(InputError, match="this is a card; use bf16"):
        gpu.require("fp8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    gpu.require("fp8")


def test_rounded_activations_do_not_tighten_the_tolerance_of_fp8():
    config = SchedulerConfig(1, 1, 1, activation_compression="int8")
    assert config.tolerance("fp8") == default_tolerance("fp8", False) > config.tolerance("bf16")
