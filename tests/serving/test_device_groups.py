"""Workers with several devices serve as one, against a local model."""

import signal

import peft
import psutil
import pytest
import torch

from swarm.errors import InputError, SwarmError
from tests.support.generation import FrontEnd, greedy, random_prompt
from tests.support.quantized_models import save_quantized_model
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
TENSOR = {"parallel": {"tensor": 2}}
EXPERT = {"parallel": {"expert": 2}}
# Two ranks divide neither its heads nor its MLP evenly, and its sizes suit the CPU kernels.
UNEVEN = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "intermediate_size": 96,
    "max_position_embeddings": 2048,
    "vocab_size": 141,
}


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("groups") / "model", **UNEVEN)


@pytest.fixture(scope="module")
def local(name):
    return load_local(name)


@pytest.fixture(scope="module")
def serving(name, tmp_path_factory):
    with Serving(name, tmp_path_factory.mktemp("group"), [TENSOR]) as serving:
        yield serving
        assert not serving.events.of("worker", state="lost")


def assert_same_results(model, local):
    with torch.no_grad():
        real = prompts()["attention_mask"].bool()
        assert_close(model(**prompts()).logits[real], local(**prompts()).logits[real])
    for beams in (1, 2):
        options = prompts() | {"max_new_tokens": 12, "num_beams": beams}
        assert torch.equal(model.generate(**options), local.generate(**options))


def processes_of(serving, worker):
    leader = psutil.Process(serving.fleet.processes[worker].pid)
    return [leader, *leader.children()]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sessions_with_uneven_heads(serving, local):
    model = serving.model()
    assert_same_results(model, local)
    many = prompts(64, 30) | {"max_new_tokens": 2}  # These are enough hidden states to go by a broadcast.
    assert torch.equal(model.generate(**many), local.generate(**many))


def test_rounds_share_pages_speculate_and_sample_on_the_group(serving, local):
    with FrontEnd(serving) as front_end:
        eventually(lambda: front_end.submit([1], 2).wait() and front_end.stats.sampled_on_workers)
        requests = [random_prompt(3 + 7 * seed, seed) * 2 for seed in range(6)] + [random_prompt(1000)]
        replies = [front_end.submit(prompt, speculate=4 * (n % 2)) for n, prompt in enumerate(requests)]
        assert [reply.wait().tokens() for reply in replies] == [greedy(local, prompt) for prompt in requests]
        again = front_end.submit(requests[-1][:992]).wait()  # Its first token comes from a stored output.
        assert again.tokens() == greedy(local, requests[-1][:992]) and again.outputs[-1].cached_tokens >= 976
    assert eventually(lambda: not serving.sessions() and not serving.cache_used())


@pytest.mark.parametrize(
    "config",
    [
        lora(target_modules="all-linear"),
        lora(target_modules=["o_proj"], modules_to_save=["norm", "down_proj", "k_proj"]),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "replaced", "prefix"],
)
def test_adapters_train_and_generate(serving, name, config):
    model, local = (adapted(each, config) for each in (serving.model(), load_local(name)))
    assert_same_gradients(model, local, batch(2))
    options = prompts() | {"max_new_tokens": 8, "num_beams": 2}
    assert torch.equal(model.generate(**options), local.generate(**options))


def test_lora_dropout_has_the_masks_of_one_device_and_the_base_models_is_refused(tmp_path):
    name = save_tiny_model(tmp_path / "model", attention_dropout=0.2)
    with Serving(name, tmp_path, [TENSOR, {}]) as serving:
        members = serving.coordinator.plane.view.members
        group, single = sorted(members, key=lambda id: -members[id].machine.parallel.tensor)
        model = adapted(serving.model(), lora(target_modules=["q_proj", "down_proj"], lora_dropout=0.3)).train()
        model.swarm.allowed_workers = [group]
        with pytest.raises(SwarmError, match="tensor parallelism cannot apply the base model's dropout"):
            model(**batch(2))
        model.swarm.allowed_workers = None
        model(**batch(2)).loss.backward()
        for module_name, module in model.named_modules():
            module.training = "lora_dropout" in module_name
        losses = []
        for worker in (group, single):
            model.swarm.allowed_workers = [worker]
            torch.manual_seed(0)
            losses.append(model(**batch(2)).loss)
        assert_close(*losses, 1e-6)
        assert abs(losses[0] - model.eval()(**batch(2)).loss) > 1e-4


@pytest.mark.parametrize(
    ("family", "worker"),
    [
        ("qwen3", TENSOR),
        ("gemma2", TENSOR),
        ("phi3", TENSOR),
        ("gpt_neox", TENSOR),
        ("mixtral", EXPERT),
        ("qwen3_moe", {"parallel": {"tensor": 2, "expert": 2}}),
        ("qwen3_next", TENSOR),
    ],
)
def test_a_family_is_served_and_fine_tuned(tmp_path, family, worker):
    name = save_tiny_model(tmp_path / "model", family)
    local = load_local(name)
    for parameter_name, parameter in local.named_parameters():
        if parameter_name.endswith(".bias"):  # They start as zeros, with which one that is added twice would not show.
            parameter.data.normal_(std=0.1)
    local.save_pretrained(name)
    with Serving(name, tmp_path, [worker]) as serving, FrontEnd(serving) as front_end:
        eventually(lambda: front_end.submit([1], 2).wait() and front_end.stats.sampled_on_workers)
        assert front_end.submit([5, 6, 7]).wait().tokens() == greedy(local, [5, 6, 7])
        assert_same_results(serving.model(), local)
        config = lora(target_modules="all-linear")
        assert_same_gradients(adapted(serving.model(), config), adapted(local, config), batch(2))


@pytest.mark.parametrize(("format", "family"), [("gptq", "qwen2"), ("fp8", "qwen3_moe")])
def test_a_quantized_checkpoint_is_sliced(tmp_path, format, family):
    name, twin = save_quantized_model(tmp_path, format, family)
    with Serving(name, tmp_path, [TENSOR]) as serving:
        assert_same_results(serving.model(), load_local(twin))


def test_quantized_weights_are_those_of_one_device(name, tmp_path):
    with Serving(name, tmp_path, [TENSOR, {}], quantize="int8") as serving:
        assert_same_results(*(serving.model(allowed_workers=[worker]) for worker in serving.fleet.processes))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_outlives_one_rank_and_no_process_is_left(name, local, tmp_path, number):
    # With so long a silence, it is the front end that must notice, and then the group itself.
    timeouts = {"silence": 200, "grace": 5}
    with Serving(name, tmp_path, [TENSOR] * 2, timeouts=timeouts) as serving, FrontEnd(serving) as front_end:
        prompt = random_prompt(20)
        reply = front_end.submit(prompt, 40, pause_at=10).until(10)
        ((worker,),) = front_end.routes()
        leader, follower = processes_of(serving, worker)
        follower.send_signal(number)
        reply.handle.resume()
        assert reply.wait().tokens() == greedy(local, prompt, 40) and front_end.stats.failovers == 1
        eventually(lambda: is_gone(leader) and is_gone(follower))


@pytest.mark.parametrize("workers", [(TENSOR, {}), ({}, TENSOR)], ids=["to-a-group", "from-a-group"])
def test_pages_move_between_unlike_workers(name, local, tmp_path, workers):
    decoding, prefilling = workers
    with Serving(name, tmp_path, [decoding], prefill_workers=1) as serving:
        prefiller = serving.add(**prefilling)
        assert eventually(lambda: serving.coordinator.plane.view.members[prefiller].is_prefill)
        with FrontEnd(serving) as front_end:
            prompt = random_prompt(300)
            assert front_end.submit(prompt).wait().tokens() == greedy(local, prompt)
            assert front_end.stats.moved_pages == 18
            assert front_end.submit(prompt[:288]).wait().tokens() == greedy(local, prompt[:288])


def test_a_group_moves_to_the_blocks_that_are_lost(name, local, tmp_path):
    with Serving(name, tmp_path, [TENSOR | {"max_blocks": 2}] * 3) as serving:
        model = serving.model()
        assert_same_results(model, local)
        spans = {event["worker"]: event["blocks"] for event in serving.events.active()}
        (sole_holder,) = (worker for worker, span in spans.items() if list(spans.values()).count(span) == 1)
        serving.signal(sole_holder)
        assert_same_results(model, local)
        assert any("moving to blocks" in event["reason"] for event in serving.events.of("worker"))


def test_a_block_that_is_too_large_for_one_device_is_served_by_a_group(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 1}
    name = save_tiny_model(tmp_path / "model", **sizes)
    memory = {"memory": 6 << 20}  # The block has 6.8 MiB.
    with Serving(name, tmp_path, [TENSOR | memory]) as serving:
        serving.fleet.add(**memory)
        assert "a block takes 6 MiB" in serving.events.wait("worker", state="left")["reason"]
        assert_same_results(serving.model(), load_local(name))


def test_a_pass_whose_graph_does_not_fit_is_recomputed(name, tmp_path):
    worker = TENSOR | {"memory": 8 << 20, "calls": tmp_path / "calls", "turn_seconds": 100}
    with Serving(name, tmp_path, [worker]) as serving:
        models = [adapted(each, lora(target_modules="all-linear")) for each in (serving.model(), load_local(name))]
        passes = []
        for rows in (1, 2, 4):
            worker["calls"].write_text("")
            assert_same_gradients(*models, batch(rows))
            passes.append(worker["calls"].read_text().count("pass"))
        assert max(passes) >= 8, passes  # It goes forward once, and then three and four times through one block.


def test_a_request_that_fails_on_every_rank_leaves_the_group_serving(serving, name, local):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = adapted(serving.model(), config)
    model.peft_config["default"].token_dim //= 2  # Its keys and values now have heads of half the size.
    model.prompt_encoder["default"].embedding = torch.nn.Embedding(3, 4 * model.peft_config["default"].token_dim * 2)
    with pytest.raises(SwarmError, match="Sizes of tensors must match"):
        model(**batch(2))
    assert_same_results(serving.model(), local)


def test_degrees_that_do_not_suit_the_model_are_refused_for_a_fleet_and_for_a_volunteer(serving, name, tmp_path):
    with pytest.raises(InputError, match="more than the model's 3 key-value heads"):
        Serving(name, tmp_path, parallel={"tensor": 4})
    process = serving.fleet.volunteer(serving.events, parallel={"expert": 2})
    assert "needs stacked experts" in serving.events.wait("worker", pid=process.pid, state="left")["reason"]
