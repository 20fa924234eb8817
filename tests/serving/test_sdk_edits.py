"""Each kind of edit, made to a local model and to a remote one, gives equal results or BadCall."""

import copy
import functools
import random
import types
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import AttentionInterface, DynamicCache, LogitsProcessor
from transformers.models.llama import modeling_llama

from swarm import BadCall, DistributedModelForCausalLM, MissingBlocks
from swarm.client.hf import edit_checks
from swarm.client.session.remote_session import RemoteSession
from swarm.model.serving.kv_cache import CACHE
from tests.support.serving_swarm import (
    Serving,
    adapted,
    assert_close,
    assert_same_gradients,
    batch,
    load_local,
    lora,
    prompts,
)
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import eventually

pytestmark = pytest.mark.slow
GENERATE = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    with Serving(save_tiny_model(folder / "model", "mistral"), folder, workers=(2, 2)) as serving:
        yield serving


@pytest.fixture(scope="module")
def originals(serving):
    """The remote model has run, so that an edit also has to get past what its checks remember."""
    remote = serving.model()
    remote(**prompts())
    return remote, load_local(serving.name).requires_grad_(False)


@pytest.fixture
def pair(originals):
    remote, local = copy.deepcopy(originals)
    remote(**prompts())
    return remote, local


class Steered(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block
        self.vector = nn.Parameter(torch.linspace(-1, 1, 32))

    def forward(self, hidden_states, *args, **kwargs):
        return self.block(hidden_states * 1.1, *args, **kwargs) + self.vector


class Around(nn.Module):
    """Runs `call(block, hidden_states, *args, **kwargs)`."""

    def __init__(self, block, call):
        super().__init__()
        self.block = block
        self.call = call

    def forward(self, *args, **kwargs):
        return self.call(self.block, *args, **kwargs)


def layers(model):
    ends = "model.layers", "transformer.h"
    return next(module for name, module in model.named_modules() if name.endswith(ends))


def arrange(model, order, copier=lambda block: block):
    blocks = layers(model)
    blocks.extend([copier(blocks[index]) for index in order])
    del blocks[: -len(order)]
    model.config.num_hidden_layers = len(order)


def wrap(model, index, call=None):
    block = layers(model)[index]
    layers(model)[index] = Around(block, call) if call else Steered(block)


def put(model, path, value):
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)


def delete_and_renumber(model):
    del model.model.layers[2]
    model.config.num_hidden_layers = 3
    model.model.layers[2].self_attn.layer_idx = 2


def wrap_forward(block):
    forward = block.forward
    block.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 0.5


def hook_with_a_module_of_its_own(block):
    block.my_scale = nn.Parameter(torch.full((32,), 0.7))
    block.register_forward_hook(lambda module, _, output: output * module.my_scale)


def edit_arguments(model, edit):
    def hook(_module, args, kwargs):
        edit(kwargs)
        return args, kwargs

    layers(model)[1].register_forward_pre_hook(hook, with_kwargs=True)


def only_the_mlp(self, hidden_states, **_):
    return hidden_states + self.mlp(hidden_states)


def zero_the_sines_afterwards(_module, _args, kwargs, _output):
    kwargs["position_embeddings"][1].data.zero_()


def with_other_class(module):
    module.__class__ = type("Halved", (type(module),), {"forward": lambda self, x, **_: x / 2})


def as_subclass(model):
    block = layers(model)[1]
    other = object.__new__(type("Halved", (type(block),), {"forward": lambda self, x, **_: x / 2}))
    vars(other).update(vars(block))
    layers(model)[1] = other


def insert_a_new_block(model):
    layers(model)[1] = type(layers(model)[0])(model.config, 1)


def with_other_attention(model):
    AttentionInterface.register("only_values", lambda module, query, *_, **__: (query.transpose(1, 2), None))
    model.config._attn_implementation = "only_values"


def with_other_rotary(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] = 10.0
    model.model.rotary_emb = type(model.model.rotary_emb)(config)


def halve(_module, _args, output):
    return output / 2


HONOURED = {
    "slice": lambda m: put(m, "model.layers", m.model.layers[1:3]),
    "every other": lambda m: put(m, "model.layers", m.model.layers[::2]),
    "delete": lambda m: m.model.layers.pop(2),
    "delete the first": lambda m: m.model.layers.pop(0),
    "delete and renumber": delete_and_renumber,
    "fewer in the config": lambda m: setattr(m.config, "num_hidden_layers", 3),
    "reverse": lambda m: put(m, "model.layers", nn.ModuleList(reversed(m.model.layers))),
    "repeat": lambda m: arrange(m, [0, 1, 2, 1, 2, 3]),
    "repeat copies": lambda m: arrange(m, [0, 1, 1, 2, 3], copy.deepcopy),
    "repeat beyond the config": lambda m: m.model.layers.insert(1, m.model.layers[0]),
    "steering module": lambda m: wrap(m, 1),
    "steering modules at both ends": lambda m: (wrap(m, 0), wrap(m, 3)),
    "skipping module": lambda m: wrap(m, 2, lambda block, x, **k: x),
    "looping module": lambda m: wrap(m, 2, lambda block, x, **k: block(block(x, **k), **k)),
    "arguments by position": lambda m: wrap(m, 1, lambda b, x, attention_mask, **k: 2 * b(x, attention_mask, **k)),
    "hidden states by name": lambda m: wrap(m, 1, lambda block, x, **k: block(hidden_states=-x, **k)),
    "forward around the block's": lambda m: wrap_forward(m.model.layers[2]),
    "forward without the block": lambda m: put(m, "model.layers.2.forward", lambda x, **_: x + 1),
    "forward hook": lambda m: m.model.layers[1].register_forward_hook(halve),
    "hook in place": lambda m: m.model.layers[1].register_forward_hook(lambda _, __, output: output.add_(0.5)),
    "hook with a parameter": lambda m: hook_with_a_module_of_its_own(m.model.layers[2]),
    "pre-hook": lambda m: m.model.layers[2].register_forward_pre_hook(lambda _, args: args[0] + 0.5),
    "full backward hook": lambda m: m.model.layers[1].register_full_backward_hook(lambda _, i, o: (i[0] - o[0] / 2,)),
    "backward pre-hook": lambda m: m.model.layers[2].register_full_backward_pre_hook(lambda _, o: (o[0].flip(-1),)),
    "final norm": lambda m: put(m, "model.norm", nn.Identity()),
}
HARMLESS = {
    "tags": lambda m: (put(m, "model.layers.1.mlp.my_tag", 1), setattr(m.config, "my_tag", 1)),
    "freezing": lambda m: (m.requires_grad_(False), m.model.layers[1].requires_grad_(False)),
    "training mode": lambda m: m.train(),
    "checkpointing": lambda m: m.train().model._set_gradient_checkpointing(True, CHECKPOINT),
    "accelerate's hook": lambda m: add_hook_to_module(m.model.layers[1], AlignDevicesHook("cpu")),
    "eager attention": lambda m: m.set_attn_implementation("eager"),
    "a new rotary embedding like the old": lambda m: put(m, "model.rotary_emb", type(m.model.rotary_emb)(m.config)),
    "an undone edit": lambda m: m.model.layers[1].mlp.register_forward_hook(halve).remove(),
    "copied arguments": lambda m: edit_arguments(m, lambda k: k.update(position_ids=k["position_ids"].clone())),
    "a cast there and back": lambda m: m.double().float(),
}
BLOCK = "model.layers.1"
REFUSED = {
    "norm": (lambda m: put(m, f"{BLOCK}.input_layernorm", nn.Identity()), "input_layernorm of block 1"),
    "weight": (lambda m: put(m, f"{BLOCK}.mlp.up_proj.weight", nn.Parameter(torch.ones(48, 32))), "up_proj.weight"),
    "weight in place": (lambda m: m.model.layers[1].mlp.up_proj.weight.data.zero_(), "on the workers"),
    "a block's parameters": (lambda m: [p.mul_(2) for p in m.model.layers[1].parameters()], "on the workers"),
    "loaded weight": (
        lambda m: m.load_state_dict({f"{BLOCK}.mlp.up_proj.weight": torch.ones(48, 32)}, strict=False),
        "up_proj.weight cannot be loaded",
    ),
    "bias": (lambda m: put(m, f"{BLOCK}.mlp.up_proj.bias", nn.Parameter(torch.ones(48))), "up_proj.bias of block 1"),
    "linear layer": (lambda m: put(m, f"{BLOCK}.mlp.up_proj", nn.Linear(32, 48)), "mlp.up_proj"),
    "another block's mlp": (lambda m: put(m, f"{BLOCK}.mlp", m.model.layers[0].mlp), "weight of block 1"),
    "activation": (lambda m: put(m, f"{BLOCK}.mlp.act_fn", nn.Tanh()), "mlp.act_fn of block 1"),
    "number": (lambda m: put(m, f"{BLOCK}.self_attn.scaling", 2.0), "self_attn.scaling of block 1"),
    "inner forward": (lambda m: put(m, f"{BLOCK}.mlp.forward", torch.tanh), "mlp.forward of block 1"),
    "forward from the parts": (
        lambda m: put(m, f"{BLOCK}.forward", types.MethodType(only_the_mlp, m.model.layers[1])),
        "parts cannot run locally",
    ),
    "inner class": (lambda m: with_other_class(m.model.layers[1].mlp), "mlp of block 1"),
    "block's class": (lambda m: with_other_class(m.model.layers[1]), "class of block 1"),
    "subclass with the block's attributes": (as_subclass, "shallow copy"),
    "new block": (insert_a_new_block, "only on the workers|local attention layer"),
    "inner hook": (lambda m: m.model.layers[1].mlp.register_forward_hook(halve), "mlp of block 1 would never run"),
    "inner backward hook": (
        lambda m: m.model.layers[1].mlp.register_full_backward_hook(lambda _, i, o: (i[0] * 0,)),
        "mlp of block 1 would never run",
    ),
    "old backward hook": (
        lambda m: m.model.layers[1].register_backward_hook(lambda _, i, o: (i[0] * 0, i[1])),
        "use register_full_backward_hook",
    ),
    "dropout": (lambda m: put(m.train(), f"{BLOCK}.self_attn.attention_dropout", 0.5), "attention_dropout"),
    "rotary module": (with_other_rotary, "rotary_emb"),
    "rotary values": (lambda m: m.model.rotary_emb.inv_freq.data.mul_(3), "rotary_emb.inv_freq"),
    "rotary scale": (lambda m: put(m, "model.rotary_emb.attention_scaling", 2.0), "rotary_emb.attention_scaling"),
    "rotary hook": (lambda m: m.model.rotary_emb.register_forward_hook(lambda _, __, o: o[::-1]), "hook on rotary"),
    "sliding window": (lambda m: setattr(m.config, "sliding_window", 2), "config.sliding_window"),
    "attention function": (with_other_attention, "_attn_implementation"),
    "keyword argument": (
        lambda m: edit_arguments(m, lambda k: k.update(position_embeddings=k["position_embeddings"][::-1])),
        "position_embeddings of block 1",
    ),
    "argument in place": (
        lambda m: edit_arguments(m, lambda k: k["position_embeddings"][1].data.zero_()),
        "position_embeddings of block 1",
    ),
    "argument in place, for the later blocks": (
        lambda m: m.model.layers[0].register_forward_hook(zero_the_sines_afterwards, with_kwargs=True),
        "position_embeddings of the layers after",
    ),
    "dropped mask": (lambda m: edit_arguments(m, lambda k: k.update(attention_mask=None)), "attention_mask of block"),
    "edited mask": (
        lambda m: edit_arguments(m, lambda k: k.update(attention_mask=torch.ones_like(k["attention_mask"]))),
        "attention_mask exists only on the workers",
    ),
    "cast mask": (
        lambda m: edit_arguments(m, lambda k: k.update(attention_mask=k["attention_mask"].to(torch.float32))),
        "attention_mask exists only on the workers",
    ),
    "global hook": (
        lambda m: torch_module.register_module_forward_hook(lambda x, _, o: o / 2 if type(x) is nn.Linear else o),
        "global module hook",
    ),
    "unfreezing the model": (lambda m: m.requires_grad_(True), "stay frozen"),
    "unfreezing the decoder": (lambda m: m.model.requires_grad_(), "stay frozen"),
    "unfreezing in a loop": (lambda m: [p.requires_grad_() for p in m.parameters()], "stay frozen"),
    "unfreezing by name": (
        lambda m: [p.requires_grad_() for name, p in m.named_parameters() if "embed" in name or "norm" in name],
        "stay frozen",
    ),
    "unfreezing a block": (lambda m: m.model.layers[-1].requires_grad_(True), "stay frozen"),
    "unfreezing a slice": (lambda m: m.model.layers[-2:].requires_grad_(True), "stay frozen"),
    "unfreezing a weight": (lambda m: setattr(m.model.layers[1].mlp.up_proj.weight, "requires_grad", True), "frozen"),
}


def results(model, use_cache=True):
    """Logits, gradients and generation. A local cache needs its blocks renumbered, so a reference goes without."""
    inputs = prompts()
    real = inputs["attention_mask"].bool()
    embeds = model.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
    logits = model(inputs_embeds=embeds, attention_mask=inputs["attention_mask"], use_cache=False).logits[real]
    logits.square().sum().backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad()
    generated = model.generate(**inputs, **GENERATE, num_beams=2, use_cache=use_cache)
    return found | {"logits": logits, "gradient": embeds.grad[real], "generated": torch.stack(generated.logits)}


def assert_same_results(remote, local):
    actual = results(remote)
    expected = results(local, use_cache=False)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(actual[name], value)
    return expected


def differ(first, second):
    return first.keys() != second.keys() or not all(torch.allclose(first[k], second[k], atol=1e-2) for k in first)


@pytest.fixture(scope="module")
def unedited(originals):
    return results(originals[1], use_cache=False)


@pytest.mark.parametrize("name", HONOURED | HARMLESS)
def test_an_edit_gives_the_local_results(pair, unedited, name):
    for model in pair:
        (HONOURED | HARMLESS)[name](model)
    assert differ(assert_same_results(*pair), unedited) == (name in HONOURED)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", REFUSED)
def test_an_edit_that_would_be_lost_is_refused(pair, unedited, name):
    edit, message = REFUSED[name]
    remote, local = pair

    def edited_results(model):
        with ExitStack() as stack:
            handle = edit(model)
            if isinstance(handle, torch.utils.hooks.RemovableHandle):
                stack.enter_context(handle)
            return results(model, use_cache=False)

    assert differ(edited_results(local), unedited)
    with pytest.raises(BadCall, match=message):
        edited_results(remote)


@pytest.mark.parametrize("target", ["MistralMLP.forward", "apply_rotary_pos_emb", "create_sliding_window_causal_mask"])
def test_patched_code_is_refused_until_it_is_restored(serving, pair, monkeypatch, target):
    with monkeypatch.context() as patch:
        patch.setattr(f"transformers.models.mistral.modeling_mistral.{target}", lambda *args, **_: args[:2])
        for model in (pair[0], serving.model()):
            with pytest.raises(BadCall, match=f"{target} is patched"):
                model(**prompts())
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", print)  # Another family's code is not its concern.
    assert_same_results(*pair)


def test_a_patch_with_a_librarys_own_function_is_refused(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(pair[0].model.norm), "forward", nn.Identity.forward)
        with pytest.raises(BadCall, match=r"MistralRMSNorm.forward is patched"):
            pair[0](**prompts())
    assert_same_results(*pair)


def test_all_that_is_outside_the_blocks_can_be_trained(pair):
    with pytest.raises(BadCall, match="on those modules"):
        for parameter in pair[0].parameters():
            parameter.requires_grad = True
    assert not any(parameter.requires_grad for parameter in pair[0].parameters())
    for model in pair:
        for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
            module.requires_grad_()
    assert_same_gradients(*pair, batch())


def test_hidden_states_follow_the_edits(pair):
    for model in pair:
        arrange(model, [3, 0, 1, 2, 2])
        wrap(model, 3)
    actual, expected = (model(**prompts(1), output_hidden_states=True, use_cache=False) for model in pair)
    assert_close(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))
    with torch.no_grad():
        cached = pair[0](**prompts(1), output_hidden_states=True, use_cache=True)
    assert_close(torch.stack(cached.hidden_states), torch.stack(expected.hidden_states))


def test_only_an_edited_place_costs_a_trip(pair, monkeypatch):
    remote = pair[0]
    segments = []
    run = RemoteSession.run
    monkeypatch.setattr(RemoteSession, "run", lambda self, *args: segments.append(self.blocks) or run(self, *args))
    arrange(remote, [0, 1, 2, 3, 1, 2])
    remote.model.layers[0] = Steered(remote.model.layers[0])
    remote.generate(**prompts(), max_new_tokens=2, min_new_tokens=2)
    assert segments == 2 * [range(1), range(1, 4), range(1, 3)]


def test_an_unchanged_model_is_not_checked_again(pair, monkeypatch):
    remote = adapted(pair[0], lora(target_modules="all-linear"))
    remote(**prompts())
    monkeypatch.setattr(edit_checks.ModuleRecord, "changes", None)
    remote.generate(**prompts(), max_new_tokens=3)


@pytest.mark.parametrize("seed", range(4))
def test_random_hooks_come_and_go_while_a_cache_grows(pair, seed):
    choose = random.Random(seed)
    pair = [adapted(model, lora(target_modules=["q_proj", "v_proj"])).base_model.model for model in pair]
    caches = [DynamicCache(), DynamicCache()]
    ids = prompts(2, 16, padding=0, seed=seed)["input_ids"]
    with torch.no_grad():
        for step, tokens in enumerate(ids.split([6, 1, 3, 1, 1, 4], 1)):
            hooked = choose.sample(range(4), choose.randint(1, 2) if step % 2 else 0)
            logits = []
            for model, cache in zip(pair, caches, strict=True):
                with ExitStack() as stack:
                    for index in hooked:
                        stack.enter_context(layers(model)[index].register_forward_hook(halve))
                    logits.append(model(tokens, **{CACHE: cache}).logits)
                cache.reorder_cache(torch.tensor([1, 0]))
                if step == 2:
                    cache.crop(-2)
            assert_close(*logits)
            caches[0] = copy.deepcopy(caches[0]) if choose.random() < 0.3 else caches[0]


def test_edits_in_the_middle_of_a_generation(pair):
    class AtTheSecondToken(LogitsProcessor):
        def __init__(self, edit):
            self.edit = edit

        def __call__(self, ids, scores):
            if ids.shape[1] == 10:
                self.edit()
            return scores

    def generate(model, edit):
        processor = AtTheSecondToken(lambda: edit(model))
        return torch.stack(model.generate(**prompts(), **GENERATE, logits_processor=[processor]).logits)

    assert_close(*(generate(model, lambda m: wrap(m, 2)) for model in pair))
    with pytest.raises(BadCall, match="filled through other blocks"):
        generate(pair[0], lambda m: m.model.layers.pop(0))
    with pytest.raises(BadCall, match="act_fn"):
        generate(pair[0], lambda m: put(m, "model.layers.0.mlp.act_fn", nn.Tanh()))


def test_a_cache_behind_a_local_module_cannot_have_its_past_changed(pair):
    remote = pair[0]
    wrap(remote, 1)
    ids = prompts(1, 6)["input_ids"]
    with torch.no_grad():
        cache = remote(ids[:, :5], use_cache=True)[CACHE]
        with pytest.raises(BadCall, match="start a new cache"):
            remote(ids[:, 5:], torch.tensor([[1, 0, 1, 1, 1, 1]]), **{CACHE: cache})
        assert_close(remote(ids[:, 5:], **{CACHE: cache}).logits, remote(ids).logits[:, 5:])


def test_a_call_that_fails_in_a_later_segment_appends_nothing(pair):
    remote, local = pair
    failures = [MissingBlocks("injected", [])]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    ids = prompts(1, 8)["input_ids"]
    with torch.no_grad():
        cache = remote(ids[:, :4], use_cache=True)[CACHE]
        remote.model.layers[2].register_forward_hook(fail_once)
        with pytest.raises(MissingBlocks):
            remote(ids[:, :2], **{CACHE: cache})
        assert_close(remote(ids[:, 4:], **{CACHE: cache}).logits, local(ids).logits[:, 4:])


def test_adapters_follow_their_blocks(pair):
    remote, local = (adapted(model, lora(target_modules="all-linear", modules_to_save=["norm"])) for model in pair)
    for model in (remote.base_model.model, local.base_model.model):
        arrange(model, [0, 2, 2, 3], copy.deepcopy)
        model.model.layers[1].mlp.up_proj.lora_B["default"].weight.data *= -3
        wrap(model, 3)
    assert_same_gradients(remote, local, batch() | {"use_cache": False})
    assert_same_results(remote.base_model.model, local.base_model.model)
    layer = remote.base_model.model.model.layers[0].mlp.up_proj
    for module in (layer, layer.base_layer, layer.lora_A["default"]):
        with module.register_forward_pre_hook(print), pytest.raises(BadCall, match="would never run"):
            remote(**prompts())
    with pytest.raises(BadCall, match="stay frozen"):
        remote.requires_grad_(True)(**prompts())


def test_blocks_of_different_kinds_need_their_config_rearranged(tmp_path):
    name = save_tiny_model(tmp_path / "model", "gemma3_text")
    with Serving(name, tmp_path, workers=(4,)) as serving:
        pair = serving.model(), load_local(name).requires_grad_(False)
        for model in pair:
            del model.model.layers[1]
        with pytest.raises(BadCall, match=r"config.layer_types\[1\] must be 'sliding_attention'"):
            pair[0](**prompts())
        for model in pair:
            del model.config.layer_types[1]
            model.config.num_hidden_layers = 3
        assert_same_results(*pair)


def test_a_family_with_positional_arguments_and_dropout(tmp_path):
    name = save_tiny_model(tmp_path / "model", "gpt2", resid_pdrop=0.2)
    with Serving(name, tmp_path, workers=(4,)) as serving:
        remote, local = pair = serving.model(), load_local(name).requires_grad_(False)
        for model in pair:
            arrange(model, [1, 0, 2, 3, 3])
            wrap(model, 1)
            model.transformer.h[2].register_full_backward_hook(lambda _, i, o: (i[0] / 2, *i[1:]))
        assert_same_results(*pair)
        remote.transformer.h[0].mlp.train()
        with pytest.raises(BadCall, match="dropout is on in only a part of block 1"):
            remote(**prompts())
        remote.transformer.h[0].train()
        assert not torch.allclose(remote(**prompts(1)).logits, local(**prompts(1), use_cache=False).logits, atol=1e-2)
        for module in remote.train().modules():  # This is how TRL turns dropout off.
            if isinstance(module, nn.Dropout):
                module.p = 0
        assert_same_results(*pair)


@pytest.mark.parametrize("family", ["bloom", "lfm2", "gemma4_small"])
def test_tuples_recurrent_states_and_side_inputs(tmp_path, family):
    name = save_tiny_model(tmp_path / "model", family)
    with Serving(name, tmp_path, workers=(4,)) as serving:
        pair = serving.model(), load_local(name).requires_grad_(False)
        for model in pair:
            wrap(model, 1, lambda block, x, *args, **kwargs: block(x * 1.2, *args, **kwargs))
        if family == "gemma4_small":
            with pytest.raises(BadCall, match="cannot be hooked, wrapped or rearranged"):
                pair[0](**prompts())
        else:
            assert_same_results(*pair)


def test_an_edited_model_outlives_a_worker(serving, tmp_path):
    with Serving(serving.name, tmp_path, workers=(4, 4)) as own:
        remote, local = own.model(), load_local(own.name)
        for model in (remote, local):
            arrange(model, [0, 2, 3, 2])
            wrap(model, 2)
        killed = []

        def kill_once(ids, scores):
            if ids.shape[1] == 11:
                killed.append(session.route[1][0])
                own.signal(killed[0])
            return scores

        with remote.inference_session() as session:
            actual = remote.generate(**prompts(), **GENERATE, logits_processor=[kill_once])
            assert killed[0] not in dict(session.route)
        expected = local.generate(**prompts(), **GENERATE, use_cache=False)
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


def test_a_blocks_parameters_can_be_frozen_and_optimized(pair):
    results = []
    for model in pair:
        model = adapted(model, lora(target_modules=["q_proj"]))
        blocks = model.base_model.model.model.layers
        for parameter in blocks[0].parameters():
            parameter.requires_grad = False
        model(**batch()).loss.backward()
        torch.optim.AdamW(blocks.parameters(), lr=0.1).step()
        results.append(model(**batch()).loss)
    assert_close(*results)


def test_a_deep_copy_is_a_frozen_reference(serving, pair):
    policy, local = (adapted(model, lora(target_modules=["q_proj", "v_proj"])) for model in pair)
    reference = copy.deepcopy(policy).requires_grad_(False)
    policy(**batch()).loss.backward()
    torch.optim.SGD([p for p in policy.parameters() if p.requires_grad], lr=10).step()
    policy.base_model.model.model.layers.pop(1)
    assert not torch.allclose(policy(**batch()).loss, local(**batch()).loss, atol=1e-3)
    with policy.inference_session() as session:
        assert_close(reference(**batch()).loss, local(**batch()).loss)
        assert session.length == 0
    assert reference.swarm is policy.swarm
    assert eventually(lambda: serving.sessions() == 0)


class InForkedWorkers(torch.utils.data.Dataset):
    def __init__(self, model, invite):
        self.calls = [lambda: model(**prompts()), lambda: DistributedModelForCausalLM.from_pretrained(swarm=invite)]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with pytest.raises(BadCall, match="forked from"):
            self.calls[index]()
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        return sum(name.startswith(("event_engine", "grpc", "lifeguard")) for name in names)


def test_a_data_loaders_workers_leave_the_connection_alone(serving, pair):
    remote, local = pair
    expected = local(**prompts(1)).logits
    loader = DataLoader(InForkedWorkers(remote, serving.invite), num_workers=2, multiprocessing_context="fork")
    with remote.inference_session(), torch.no_grad():
        for _ in range(3):
            assert [int(grpc_threads) for grpc_threads in loader] == [0, 0]
            assert_close(remote(**prompts(1)).logits, expected)
