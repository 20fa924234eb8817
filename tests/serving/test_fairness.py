"""How the engine treats an owner with one request beside an owner with many."""

import itertools

import pytest

from swarm.client.generation import route
from tests.support.generation import FrontEnd, greedy, random_prompt
from tests.support.serving_swarm import Serving, load_local
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("fairness") / "model", max_position_embeddings=4096)


def test_a_flood_gets_short_rounds_only_once_another_owner_is_about(name, tmp_path, monkeypatch):
    rounds = []  # The tokens of the flood and of the other owner in each.
    send = route.Route.send

    def spy(own, number, sent, *rest):
        own.cheap_tokens = 0  # It is measured, and would differ from run to run.
        counts = {"flood": 0, "other": 0}
        for sequence, entry in zip(sent.sequences, sent.entries, strict=True):
            counts[sequence.generation.request.owner] += entry.asked
        rounds.append(tuple(counts.values()))
        send(own, number, sent, *rest)

    monkeypatch.setattr(route.Route, "send", spy)
    local = load_local(name)
    with Serving(name, tmp_path, [4]) as serving, FrontEnd(serving) as front_end:
        flood = [front_end.submit(random_prompt(5, seed), 3000, owner="flood") for seed in range(40)]
        eventually(lambda: (40, 0) in rounds)
        prompt = random_prompt(9, 99)
        assert front_end.submit(prompt, 20, owner="other").wait().tokens() == greedy(local, prompt, 20)
        late = front_end.submit(random_prompt(100), 10, owner="flood").wait()
        assert late.tokens() == greedy(local, random_prompt(100), 10)
        assert flood[-1].until(30).tokens()[:30] == greedy(local, random_prompt(5, 39), 30)
    since = list(itertools.dropwhile(lambda counts: not counts[1], rounds))
    assert since[:20] == [(0, 9)] + [(16, 1)] * 19
    assert max(tokens for tokens, _ in since[20:]) == 16


def test_a_flood_that_fills_the_kv_cache_makes_room_for_another_owner(name, tmp_path):
    with Serving(name, tmp_path, [{"memory": 1_000_000}]) as serving, FrontEnd(serving) as front_end:
        for seed in range(20):  # The cache holds about 900 tokens.
            front_end.submit(random_prompt(100, seed), 400, owner="flood")
        eventually(lambda: serving.sessions() and front_end.stats.waiting)
        prompt = random_prompt(600, 99)
        tokens = front_end.submit(prompt, 5, owner="other").wait().tokens()
        assert front_end.stats.running + front_end.stats.waiting >= 20
    assert tokens == greedy(load_local(name), prompt, 5)
