"""Device groups whose ranks are threads, against plain `transformers` on one microbatch."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from swarm.errors import InputError
from swarm.model.losses.base import Loss
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.parallel.mesh import even_bounds
from swarm.model.parallel.plan import ParallelPlan, Split
from swarm.model.parallel.threads import run_on_threads
from swarm.model.training.loss_call import NamedTensors
from swarm.model.training.parallel import context_parallel, zero
from swarm.model.training.parallel.on_threads import run_on_ranks, stored_on
from swarm.model.training.parallel.rank_stage import RankStage, SharedInputs
from swarm.model.training.parallel.shards import Shard
from swarm.model.training.parallel.support import check_parallel_training
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions, trainable
from swarm.settings import Parallel, parse_settings
from tests.support.balance_loss import balance_loss_and_loads
from tests.support.reference_trainer import pad
from tests.support.tiny_models import tiny_config

# No degree here divides these heads, this vocabulary or these widths.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48, "vocab_size": 101}
UNEVEN |= {"intermediate_size": 41, "tie_word_embeddings": True}
KINDS = [
    {"tensor": 2},
    {"fsdp": 2},
    {"fsdp": 4, "zero": 2},
    {"context": 2},
    {"tensor": 2, "fsdp": 2},
    {"tensor": 2, "context": 2, "zero": 3},
]
EXPERT_KINDS = [{"expert": 3}, {"expert": 2, "fsdp": 2}, {"expert": 2, "tensor": 2}, {"expert": 2, "context": 2}]


def model_of(family, **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Biases and norms start alike, which would hide errors in them.
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model, parse_config(config.to_json_string())


def ragged_rows():
    """The third has no target, and padding tokens occur in the text."""
    rng = random.Random(0)
    rows = []
    for length, masked in ((13, 2), (5, 1), (7, 7)):
        ids = [0, *(rng.randrange(101) for _ in range(length - 1))]
        rows.append({"input_ids": ids, "labels": [-100] * masked + ids[masked:]})
    return rows


def inputs_of(rows, is_packed=False, **options):
    batch = pad(rows)
    lengths = [len(row["input_ids"]) for row in rows]
    if not is_packed:
        return StageInputs(batch["input_ids"], batch["labels"], None, None, row_lengths=lengths, **options)
    real = batch["attention_mask"].bool()
    return StageInputs(batch["input_ids"][real][None], batch["labels"][real][None], None, None, lengths, **options)


def tensors_of(model):
    own = {name: trainable(value.detach(), torch.zeros_like(value)) for name, value in model.named_parameters()}
    return {name: value for name, value in model.named_buffers() if name in model.state_dict()} | own


def summed_loss(model, rows):
    batch = pad(rows)
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], output_router_logits=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum")


def check(family, changes, kind, settings):
    meta_model = MetaModel(parse_config(tiny_config(family, **changes).to_json_string()))
    base = {"model": "x", "data": {"path": "x", "seq_len": 16}, "steps": 1, "output": "x"}
    check_parallel_training(parse_settings(base | settings), meta_model, Parallel(**kind))


def assert_same_gradients(model, tensors, tolerance=1e-4):
    floor = 1e-3 * max(value.grad.norm() for value in model.parameters())
    for name, value in model.named_parameters():
        assert (tensors[name].grad - value.grad).norm() <= tolerance * (value.grad.norm() + floor), name


@pytest.mark.parametrize(
    ("family", "changes", "kinds"),
    [
        ("llama", UNEVEN | {"attention_bias": True, "mlp_bias": True}, KINDS),
        ("qwen3", UNEVEN, KINDS),
        ("gemma3_text", UNEVEN, KINDS),
        ("gpt_neox", {"num_attention_heads": 6, "hidden_size": 48, "vocab_size": 101}, KINDS),
        ("phi3", {}, [{"tensor": 2}]),
        ("olmo2", {}, [{"tensor": 2, "context": 2}]),
        ("gpt2", {}, [{"fsdp": 2}]),
        ("mistral", UNEVEN, [{"context": 4}]),
        ("qwen3_moe", UNEVEN, EXPERT_KINDS),
        ("mixtral", UNEVEN | {"intermediate_size": 40}, EXPERT_KINDS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_gives_the_gradients_of_one_process(monkeypatch, family, changes, kinds):
    monkeypatch.setattr(zero, "_ALONE_VALUES", 2000)  # Some matrices then travel alone, and others in buckets.
    model, config = model_of(family, **changes)
    rows = ragged_rows()
    expected = summed_loss(model, rows)
    expected.backward()
    for number, kind in enumerate(kinds):
        is_packed = number % 2 == len(family) % 2
        options = StageOptions(is_packed=is_packed, recompute=number % 3 == len(family) % 3)
        tensors = tensors_of(model)
        loss = run_on_ranks(Parallel(**kind), config, tensors, inputs_of(rows, is_packed), options)
        assert loss == pytest.approx(expected.item(), rel=1e-5), kind
        assert_same_gradients(model, tensors)


@pytest.mark.parametrize("kind", [{"tensor": 2, "fsdp": 2}, {"expert": 2, "context": 2, "zero": 3}], ids=str)
def test_bf16_stays_within_its_rounding(kind):
    model, config = model_of("qwen3_moe", num_experts_per_tok=4)  # Rounding cannot change the choice of all experts.
    summed_loss(model, ragged_rows()).backward()
    tensors = tensors_of(model)
    run_on_ranks(Parallel(**kind), config, tensors, inputs_of(ragged_rows()), StageOptions("bf16"))
    assert_same_gradients(model, tensors, tolerance=0.1)


def test_experts_with_biases_are_gathered_in_16_bits_and_run_under_a_lora():
    gpt_oss = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "num_key_value_heads": 2}
    for lora in (None, {"r": 2}):
        check("gpt_oss", gpt_oss | {"intermediate_size": 16}, {"fsdp": 2}, {"precision": "bf16", "lora": lora})


class EveryQuantity(Loss):
    needs_entropy = needs_log_normalizer = True
    candidates = "others"
    temperature = 0.7
    candidate_temperature = 2.0

    def __call__(self, targets):
        by_sequence = targets.sum_by_sequence(targets.log_probs).square().sum() / 100
        return by_sequence + (targets.entropy * targets.log_normalizer).sum() + targets.candidate_log_probs.sum()


@pytest.mark.parametrize("kind", [{"tensor": 3}, {"tensor": 2, "fsdp": 2}, {"context": 2}], ids=str)
def test_a_loss_gets_the_same_quantities_from_sharded_targets_and_vocabulary(kind):
    model, config = model_of("llama", **UNEVEN)
    batch = pad(ragged_rows())
    is_target = batch["labels"][:, 1:] != -100
    others = torch.randint(101, (int(is_target.sum()), 3))
    logits = model(batch["input_ids"]).logits[:, :-1]
    log_probs = (logits / 0.7).log_softmax(-1)
    own = log_probs.gather(2, batch["input_ids"][:, 1:, None])[..., 0] * is_target
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    expected = own.sum(1).square().sum() / 100 + (entropy * (logits / 0.7).logsumexp(-1))[is_target].sum()
    expected += (logits[is_target] / 2).log_softmax(-1).gather(1, others).sum()
    expected.backward()

    tensors = tensors_of(model)
    inputs = inputs_of(ragged_rows(), loss=EveryQuantity(), named=NamedTensors({"others": others}))
    loss = run_on_ranks(Parallel(**kind), config, tensors, inputs, StageOptions())
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(model, tensors)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_balance_loss_is_that_of_each_sequence_on_any_layout(family, is_packed):
    model, config = model_of(family, output_router_logits=True, router_aux_loss_coef=0.5)
    rows = ragged_rows()
    balance, loads = balance_loss_and_loads(model, rows)
    targets = int((pad(rows)["labels"][:, 1:] != -100).sum())
    (summed_loss(model, rows) + 0.5 * targets * balance).backward()
    inputs = inputs_of(rows, is_packed, loss_weight=1.0)
    options = StageOptions(is_packed=is_packed, recompute=is_packed)

    tensors = tensors_of(model)
    stage = PipelineStage(config, 0, 4, tensors, torch.device("cpu"), options)
    stage.loss(inputs, 1.0, add=True)
    figures = {name: total / divisor for name, (total, divisor) in stage.take_scalars().items()}
    assert figures.pop("balance_loss") == pytest.approx(balance.item(), rel=1e-5)
    assert list(figures) == [f"expert_load/{block}" for block in range(4)]
    assert torch.allclose(torch.stack(list(figures.values())), loads)
    assert_same_gradients(model, tensors)

    for kind in ({"expert": 2, "tensor": 2}, {"context": 2, "fsdp": 2}):
        tensors = tensors_of(model)
        run_on_ranks(Parallel(**kind), config, tensors, inputs, options)
        assert_same_gradients(model, tensors)


def test_the_parity_check_refuses_a_family_that_a_layout_would_change(monkeypatch):
    monkeypatch.setattr(context_parallel, "_own_positions", lambda axis, _, args, kwargs: (args, first_half(kwargs)))

    def first_half(kwargs):
        return kwargs | {"position_embeddings": tuple(each.chunk(2, 1)[0] for each in kwargs["position_embeddings"])}

    with pytest.raises(InputError, match="the loss of a small copy"):
        check("llama", {}, {"context": 2}, {})


def test_tensor_parallelism_keeps_a_share_of_the_norms_activations_and_of_the_logits():
    model, config = model_of("llama")
    inputs = inputs_of(ragged_rows()[:1])

    def shapes_seen(mesh):
        stored = stored_on(ParallelPlan(MetaModel(config), mesh.parallel), tensors_of(model), mesh.rank)
        stage = RankStage(mesh, config, 0, 4, stored, StageOptions())
        seen = {}
        for name in ("model.layers.1.input_layernorm", "model.norm", "lm_head"):
            module = stage._stage._model.get_submodule(name)
            module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.shape[1:]}))
        stage.loss(SharedInputs.of(inputs), 1.0, True, inputs if mesh.rank == 0 else None)
        return seen

    expected = {"model.layers.1.input_layernorm": (7, 32), "model.norm": (7, 32), "lm_head": (11, 64)}
    assert run_on_threads(Parallel(tensor=2), shapes_seen) == [expected] * 2


@pytest.mark.parametrize("seed", range(40))
def test_every_value_of_any_range_is_on_exactly_one_rank(seed):
    rng = random.Random(seed)
    parallel = Parallel(**{name: rng.randint(1, 3) for name in ("tensor", "expert", "fsdp")})
    whole = torch.arange(1.0, 1 + 7 * 5 * 3).view(rng.sample([7, 5, 3], 3))
    degree = rng.choice(["tensor", "expert", None])
    dimension = rng.randrange(3)
    split = degree and Split(degree, dimension, even_bounds(whole.shape[dimension], getattr(parallel, degree)))
    start, stop = sorted(rng.choices(range(whole.numel() + 1), k=2))
    found = torch.zeros(stop - start)
    for rank in range(parallel.devices):
        shard = Shard(whole.shape, split, parallel, rank)
        for run in shard.runs(start, stop):
            run.in_whole(found, start).add_(run.in_shard(shard.take(whole).view(-1), 0))
    assert torch.equal(found, whole.view(-1)[start:stop])


@pytest.mark.parametrize(
    ("family", "changes", "kind", "settings", "message"),
    [
        ("llama", {}, {"tensor": 3}, {}, "more than the model's 2 key-value heads"),
        ("llama", {}, {"tensor": 2, "context": 4}, {}, "more than the 2 attention heads of a rank"),
        ("llama", {}, {"expert": 2}, {}, "needs stacked experts"),
        ("qwen3_moe", {}, {"expert": 5}, {}, "more than the model's 4 experts"),
        ("gpt2", {}, {"tensor": 2}, {}, "transformers has none for gpt2"),
        ("gpt2", {"resid_pdrop": 0.1}, {"fsdp": 2}, {}, "dropout"),
        ("gpt2", {}, {"context": 3}, {"data": {"path": "x", "seq_len": 64}}, "at most 63"),
        ("phi3", {"intermediate_size": 41}, {"tensor": 2}, {}, "does not divide the 41 features"),
        ("gpt2", {}, {"context": 2}, {}, "it reshapes the blocks' output"),
        ("lfm2", {}, {"context": 2}, {}, "recurrent state"),
        ("gemma2", {}, {"context": 2}, {}, "gemma2 cannot be trained with parallel: context=2"),
        ("llama", {}, {"fsdp": 2}, {"lora": {"dropout": 0.1}}, "lora.dropout"),
        ("llama", {}, {"fsdp": 2}, {"lora": {"quantize": "int8"}}, "quantized"),
        ("llama", {}, {"tensor": 2}, {"lora": {"trainable_tokens": [3]}}, "trainable_tokens"),
        ("llama", {}, {"fsdp": 2}, {"optimizer": {"name": "muon"}}, "muon updates whole matrices"),
        ("llama", {}, {"fsdp": 2}, {"optimizer": {"name": "adamw8bit"}}, "adamw8bit"),
        ("llama", {}, {"fsdp": 2}, {"optimizer": {"shard": True}}, "optimizer.shard"),
        ("llama", {}, {"fsdp": 2}, {"precision": "fp8"}, "fp8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_differ_from_one_device_is_refused(family, changes, kind, settings, message):
    with pytest.raises(InputError, match=message):
        check(family, changes, kind, settings)
