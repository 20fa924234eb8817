"""Workers that serve more than fits, and the 8-bit KV cache, in real processes."""

import pytest

from swarm.coordinator.serving.preflight import resolve_served_model
from swarm.errors import InputError
from swarm.settings import ServeSettings, parse_section
from tests.support.generation import FrontEnd, greedy, random_prompt
from tests.support.serving_swarm import Serving, adapted, assert_same_gradients, batch, load_local, lora
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import eventually

PROMPTS = [random_prompt(5 + 9 * seed, seed) for seed in range(4)]


@pytest.mark.slow
def test_a_volunteer_with_a_quarter_of_the_memory_serves_what_nobody_else_holds(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 24, "initializer_range": 0.03}
    name = save_tiny_model(tmp_path / "model", max_position_embeddings=256, **sizes)
    local = load_local(name)
    memory = local.num_parameters()  # Each takes 4 bytes.
    with Serving(name, tmp_path, [8], wait=False, checks={"rate": 0}) as serving:
        quick = serving.events.wait("worker", state="active")["worker"]
        _, slow = serving.volunteer(memory=memory, offload="disk")
        serving.events.wait("ready")
        assert [(each["blocks"], each["offload"]) for each in serving.status().values()] == [
            ([[0, 8]], None),
            ([[0, 24]], "disk"),
        ]
        with FrontEnd(serving) as front_end:
            replies = [front_end.submit(prompt, 8, pause_at=1).until(1) for prompt in PROMPTS[:2]]
            (route,) = [each for each in front_end.engine._router.routes.values() if each.sequences]
            assert [(hop.worker, hop.blocks) for hop in route.hops] == [(quick, range(8)), (slow, range(8, 24))]
            assert route.depth == 1 and eventually(lambda: route.has_room)
            route.rounds_at_head += 1  # A round that went now would keep the sequences in two batches for good.
            assert not route.has_room
            route.rounds_at_head -= 1
            serving.signal(quick)
            for reply in replies:
                reply.handle.resume()
            assert [reply.wait().tokens() for reply in replies] == [greedy(local, each, 8) for each in PROMPTS[:2]]
            assert front_end.stats.failovers
        inputs = {key: value[:, :8] for key, value in batch(1).items()}
        config = lora(target_modules=["q_proj"])
        assert_same_gradients(adapted(serving.model(), config), adapted(local, config), inputs)


@pytest.mark.slow
def test_eight_bit_pages_move_and_are_rebuilt_with_the_same_tokens(tmp_path):
    name = save_tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=64, max_position_embeddings=2048)
    with Serving(name, tmp_path, [4] * 2, prefill_workers=1, kv_cache="int8") as serving:
        members = serving.coordinator.plane.view.members
        eventually(lambda: any(member.is_prefill and member.blocks for member in list(members.values())))
        with FrontEnd(serving) as front_end:
            for seed in range(5):  # A prompt does not wait for a prefill worker that has yet to answer.
                prompt = random_prompt(200, seed)
                undisturbed = front_end.submit(prompt, 12).wait().tokens()
                if front_end.stats.moved_pages:
                    break
            assert front_end.stats.moved_pages == 12
            reply = front_end.submit(prompt, 12, pause_at=4).until(4)
            ((decoder,),) = front_end.routes()
            pool_bytes = members[decoder].load.cache_size
            serving.signal(decoder)
            reply.handle.resume()
            assert reply.wait().tokens() == undisturbed and front_end.stats.failovers
    assert undisturbed[:4] == greedy(load_local(name), prompt, 4)
    assert pool_bytes and pool_bytes % (16 * 2 * 2 * (16 + 4)) == 0


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"offload_to": "host", "device": "cpu"}, "--offload host needs a CUDA GPU"),
        ({"offload_folder": "x"}, "--offload-folder needs --offload disk"),
        ({"offload_to": "disk", "workers": 0}, "volunteers give it to join"),
        ({"offload_to": "disk", "parallel": {"tensor": 2}}, "--parallel takes neither"),
        ({"kv_cache": "int8", "parallel": {"tensor": 2}}, "--parallel takes neither"),
        ({"kv_cache": "int4"}, "int8"),
    ],
)
def test_options_that_cannot_work_are_refused(options, text):
    with pytest.raises(InputError, match=text):
        parse_section(ServeSettings, {"model": "m"} | options)


def test_an_unpaged_kv_cache_is_not_kept_in_eight_bits(tmp_path):
    with pytest.raises(InputError, match="--kv-cache: this model's KV cache is not paged"):
        resolve_served_model(ServeSettings(model=save_tiny_model(tmp_path, "lfm2"), kv_cache="int8"), print)
