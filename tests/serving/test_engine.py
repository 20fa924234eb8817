"""The API's one loop against a local model: what a request may ask for, and how rounds are made."""

import random

import numpy as np
import pytest
import torch

from swarm.client.generation import route
from swarm.client.generation.requests import Embedding, PromptLogprobs, SamplingParams
from swarm.errors import BadCall
from tests.support.generation import FrontEnd, greedy, random_prompt
from tests.support.serving_swarm import Serving, load_local
from tests.support.tiny_models import VOCABULARY, save_tiny_model
from tests.support.training_swarm import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with Serving(save_tiny_model(folder / "model", max_position_embeddings=4096), folder) as serving:
        yield serving


@pytest.fixture(scope="module")
def local(serving):
    return load_local(serving.name)


@pytest.fixture(scope="module")
def shared_front_end(serving):
    with FrontEnd(serving) as front_end:
        eventually(lambda: front_end.submit([1], 2).wait() and front_end.stats.sampled_on_workers)
        yield front_end
    assert eventually(lambda: not serving.sessions() and not serving.cache_used())


@pytest.fixture
def front_end(shared_front_end):
    yield shared_front_end
    assert eventually(lambda: not shared_front_end.stats.running)
    assert (shared_front_end.stats.failovers, shared_front_end.stats.preemptions) == (0, 0)


@pytest.fixture
def rounds(monkeypatch):
    """Each round's entries, and how many rounds were in flight with it."""
    seen = []
    send = route.Route.send

    def spy(own, number, sent, *rest):
        send(own, number, sent, *rest)
        seen.append((sent.entries, len(own.in_flight)))

    monkeypatch.setattr(route.Route, "send", spy)
    return seen


def test_many_requests_share_rounds_that_keep_both_spans_at_work(front_end, local, rounds):
    here = front_end.stats.sampled_here
    prompts = [random_prompt(3 + 5 * seed, seed) for seed in range(16)]
    replies = [front_end.submit(prompt, 60) for prompt in prompts]
    assert [reply.wait().tokens() for reply in replies] == [greedy(local, prompt, 60) for prompt in prompts]
    assert len(rounds) < 16 * 60 / 3 and max(in_flight for _, in_flight in rounds) == 2
    assert front_end.stats.sampled_here == here


def test_rounds_travel_on_links_and_not_through_grpc(front_end):
    connections = [known.connection for known in front_end.client._known.values()]
    assert len(connections) == 2 and eventually(lambda: all(each._outbox.is_on_link for each in connections))


def test_a_long_prompt_goes_in_chunks_beside_a_stream_and_is_then_cached_for_its_owner(front_end, local, rounds):
    prompt = random_prompt(3000, 1)
    stream = front_end.submit([5], 4000).until(1)
    first = front_end.submit(prompt, 3, owner="a").wait()
    stream.handle.cancel()
    chunks = [entry for entries, _ in rounds for entry in entries if entry.asked > 1]
    assert len(chunks) > 1 and not any(entry.start % 16 for entry in chunks)
    again, other = (front_end.submit(prompt, 3, owner=owner).wait() for owner in "ab")
    assert first.tokens() == again.tokens() == other.tokens() == greedy(local, prompt, 3)
    assert [reply.outputs[-1].cached_tokens for reply in (first, again, other)] == [0, 2992, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_seed_gives_the_same_tokens_alone_in_a_crowd_with_drafts_and_sampled_anywhere(serving, front_end, seed):
    rng = random.Random(seed)
    cases = []
    for number in range(12):
        params = SamplingParams(
            seed=number,
            temperature=rng.choice([0, 0.3, 1]),
            top_k=rng.choice([0, 3]),
            top_p=rng.choice([1, 0.8]),
            bias=dict.fromkeys(range(4), 8.0),
            frequency_penalty=rng.choice([0, 0.05]),
            repetition_penalty=rng.choice([1, 1.1]),
        )
        prompt = rng.choices(range(4), k=rng.randint(1, 70))
        cases.append(
            {"prompt": prompt, "max_tokens": rng.randint(1, 50), "params": params, "count": rng.choice([1, 1, 3])}
        )

    def results(replies):
        return [[reply.wait().tokens(number) for number in range(3)] for reply in replies]

    alone = results([front_end.submit(**case).wait() for case in cases])
    accepted = front_end.stats.accepted_draft_tokens
    assert results([front_end.submit(**case, speculate=8) for case in cases]) == alone
    assert front_end.stats.accepted_draft_tokens > accepted
    with FrontEnd(serving, "here") as other:
        assert results([other.submit(**case) for case in cases]) == alone
        assert other.stats.sampled_here and not other.stats.sampled_on_workers


def test_the_repetition_penalty_and_min_tokens_are_those_of_transformers(front_end, local):
    prompt = random_prompt(20)
    penalised = front_end.submit(prompt, params=SamplingParams(repetition_penalty=1.5)).wait().tokens()
    assert penalised == greedy(local, prompt, repetition_penalty=1.5) != greedy(local, prompt)
    params = SamplingParams(bias={7: 100})
    tokens = front_end.submit(prompt, params=params, end_tokens=frozenset([7]), min_tokens=5).wait().tokens()
    assert tokens == [*greedy(local, prompt, 5, suppress_tokens=[7]), 7]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_prompt_is_scored_over_several_rounds(front_end, local, max_tokens):
    prompt = random_prompt(700, 2)
    reply = front_end.submit(prompt, max_tokens, scores_prompt=True, prompt_alternatives=2).wait()
    table = local(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    scores = reply.outputs[0]
    assert isinstance(scores, PromptLogprobs)
    assert [each.logprob for each in scores.tokens] == pytest.approx(table[range(699), prompt[1:]].tolist(), abs=1e-4)
    assert [each.logprobs[1] for each in scores.tokens] == pytest.approx(table.topk(2).values[:, 1].tolist(), abs=1e-4)
    assert reply.tokens() == greedy(local, prompt, 2)[:max_tokens]


def test_embeddings_pool_the_final_hidden_states_beside_a_stream(front_end, local):
    prompt = random_prompt(600, 3)
    states = local.model(torch.tensor([prompt])).last_hidden_state[0].detach()
    weights = torch.arange(1.0, 601)
    expected = {
        "first": states[0],
        "last": states[-1],
        "mean": states.mean(0),
        "max": states.amax(0),
        "weighted_mean": weights @ states / weights.sum(),
    }
    stream = front_end.submit([5], 100)
    replies = {kind: front_end.submit(prompt, 0, pooling=kind) for kind in expected}
    for kind, reply in replies.items():
        embedding = reply.wait().outputs[0]
        assert isinstance(embedding, Embedding)
        np.testing.assert_allclose(embedding.values, expected[kind], atol=1e-4)
    assert stream.wait().tokens() == greedy(local, [5], 100)


class Cycle:
    """Allows only the tokens whose remainder by 3 is that of their position, and gives up at the `limit`."""

    def __init__(self, limit=1000):
        self.length = 0
        self.limit = limit

    def masks(self, accepted, draft):
        self.length += len(accepted)
        if self.length >= self.limit:
            raise BadCall("the grammar is at its limit")
        valid = next((n for n, token in enumerate(draft) if token % 3 != (self.length + n) % 3), len(draft))
        allowed = np.arange(-(-VOCABULARY // 32) * 32) % 3 == (self.length + np.arange(valid + 1))[:, None] % 3
        return np.packbits(allowed, 1, bitorder="little").view(np.int32)


def test_a_constraint_holds_with_drafts_and_its_error_ends_only_its_request(front_end, local):
    prompt = random_prompt(9)

    def allowed(_, ids):
        return list(range((len(ids) - len(prompt)) % 3, VOCABULARY, 3))

    failing = front_end.submit(prompt, make_constraint=lambda: Cycle(5))
    replies = [front_end.submit(prompt, 80, make_constraint=Cycle, speculate=count) for count in (0, 8)]
    assert [reply.wait().tokens() for reply in replies] == [
        greedy(local, prompt, 80, prefix_allowed_tokens_fn=allowed)
    ] * 2
    with pytest.raises(BadCall, match="at its limit"):
        failing.wait()


def test_a_paused_request_holds_back_only_itself(front_end, local):
    paused = front_end.submit([5], 400)
    paused.handle.pause()
    front_end.submit([6], 400).wait()
    assert paused.inbox.qsize() < 400 and front_end.stats.running
    paused.handle.resume()
    assert paused.wait().tokens() == greedy(local, [5], 400)
