"""The API's one loop through failures, short memory, volunteers and prefill workers, against a local model."""

import signal

import pytest

from swarm.client.connection import WorkerConnection
from swarm.client.generation.results import Results
from swarm.client.retry import CallTooLarge
from swarm.errors import MissingBlocks, SwarmError
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from tests.support.byzantine import Cheat
from tests.support.generation import FrontEnd, greedy, random_prompt
from tests.support.serving_swarm import Serving, adapted, assert_same_gradients, batch, load_local, lora
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import Fault, eventually

pytestmark = pytest.mark.slow
PROMPTS = [random_prompt(5 + 9 * seed, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("rounds") / "model", max_position_embeddings=2048)


@pytest.fixture(scope="module")
def local(name):
    return load_local(name)


def assert_unbroken(front_end, local, action=None, prompts=PROMPTS, count=40):
    """`action` runs while every request is in the middle of its reply."""
    pause_at = 1 if action else -1
    replies = [front_end.submit(prompt, count, pause_at, speculate=4 * (n % 2)) for n, prompt in enumerate(prompts)]
    if action:
        for reply in replies:
            reply.until(1)
        action()
        for reply in replies:
            reply.handle.resume()
    assert [reply.wait().tokens() for reply in replies] == [greedy(local, prompt, count) for prompt in prompts]


def assert_nothing_leaks(serving):
    assert eventually(lambda: not serving.sessions() and not serving.cache_used())


@pytest.mark.parametrize(
    "fault",
    [
        Fault("prefill", "kill", stage=3),
        Fault("decode", "kill", 9, stage=0),
        Fault("decode", "freeze", 9, stage=3),
        *(Fault("decode", what, 9) for what in ("term", "error", "bug", "overflow")),
        Fault("decode", "overflow", 9, stage=3),
    ],
    ids=lambda fault: f"{fault.where}-{fault.what}-{fault.stage}",
)
def test_requests_outlive_a_worker(name, local, tmp_path, fault):
    # With so long a silence, only the front end's shorter wait for a worker that has a spare can end a freeze.
    timeouts = {"silence": 200} if fault.what == "freeze" else {}
    with Serving(name, tmp_path, [2] * 4, [fault], timeouts=timeouts) as serving, FrontEnd(serving) as front_end:
        assert_unbroken(front_end, local)
        assert serving.fired(fault) and (front_end.stats.failovers or fault.what == "term")
        if fault.what != "freeze":
            assert_nothing_leaks(serving)


def test_only_a_replacement_computes_the_replay(name, local, tmp_path):
    with Serving(name, tmp_path, [1] * 4) as serving, FrontEnd(serving) as front_end:
        originals = list(serving.fleet.processes)
        prompt = random_prompt(20)
        marks = [Fault("prefill", "note", nth=2, always=True)]  # A worker's first such batch is the prompt.
        for _ in originals:
            serving.add(max_blocks=1, own_faults=marks)
        watched = [id for id in serving.fleet.processes if id not in originals]
        front_end.client.allowed_workers = watched
        reply = front_end.submit(prompt, 40, pause_at=10).until(10)
        (route,) = front_end.routes()
        front_end.client.allowed_workers = None
        serving.signal(route[1])
        reply.handle.resume()
        assert reply.wait().tokens() == greedy(local, prompt, 40)
        assert front_end.stats.failovers == 1 and not serving.fired(marks[0])


def test_a_frozen_worker_with_no_spare_is_awaited_and_missing_blocks_are_named(name, local, tmp_path):
    with Serving(name, tmp_path, [2, 2], timeouts={"silence": 200}) as serving, FrontEnd(serving) as front_end:
        first, _ = serving.fleet.processes

        def freeze_for_a_while():
            connection = front_end.client._known[first].connection
            serving.signal(first, signal.SIGSTOP)
            eventually(lambda: connection.unanswered_seconds() > 1.5)
            serving.signal(first, signal.SIGCONT)

        assert_unbroken(front_end, local, freeze_for_a_while)
        assert not front_end.stats.failovers
        front_end.client.timeout = 1
        reply = front_end.submit([1], pause_at=1).until(1)
        serving.signal(first)
        reply.handle.resume()
        with pytest.raises(MissingBlocks, match=r"no worker took blocks \d-\d within 1 s"):
            reply.wait()


def test_the_front_end_carries_what_workers_cannot_push(name, local, tmp_path):
    fault = Fault("send:Round", "drop", nth=5, always=True)
    with Serving(name, tmp_path, [2, 2], [fault]) as serving, FrontEnd(serving) as front_end:
        assert_unbroken(front_end, local)
        assert len(fault.marker(tmp_path).read_text().split()) <= 2
        assert_nothing_leaks(serving)


def test_an_error_on_every_worker_ends_the_request_with_its_cause(name, tmp_path):
    with (
        Serving(name, tmp_path, [4], [Fault("prefill", "overflow", always=True)]) as serving,
        FrontEnd(serving) as front_end,
        pytest.raises(SwarmError, match="not finite"),
    ):
        front_end.submit([1, 2]).wait()


def test_requests_beyond_the_memory_are_preempted_or_refused(name, local, tmp_path):
    with Serving(name, tmp_path, [{"max_blocks": 2, "memory": 500_000}] * 2) as serving, FrontEnd(serving) as front_end:
        assert_unbroken(front_end, local, count=200)
        assert front_end.stats.preemptions
        with pytest.raises(CallTooLarge, match="lack the memory"):
            front_end.submit(random_prompt(2000)).wait()
        assert_nothing_leaks(serving)


@pytest.mark.parametrize("family", ["bloom", "phi3"])
def test_unpaged_caches_and_changing_frequencies_are_replayed(tmp_path, family):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 24}
    rope = {"rope_parameters": {"rope_type": "longrope", **factors}, "original_max_position_embeddings": 24}
    name = save_tiny_model(tmp_path / "model", family, **rope if family == "phi3" else {})
    with Serving(name, tmp_path, [2] * 4) as serving, FrontEnd(serving) as front_end:
        prompts = [random_prompt(length, length) for length in (5, 20, 30)]
        expected = [front_end.submit(prompt, 30).wait().tokens() for prompt in prompts]
        assert expected[2] == greedy(load_local(name), prompts[2])
        assert expected[0][:19] == greedy(load_local(name), prompts[0], 19)
        replies = [front_end.submit(prompt, 30, pause_at=6, speculate=4, owner="other") for prompt in prompts]
        for reply in replies:
            reply.until(6)
        serving.signal(front_end.routes()[0][0])
        for reply in replies:
            reply.handle.resume()
        assert [reply.wait().tokens() for reply in replies] == expected and front_end.stats.failovers


@pytest.mark.parametrize("where", ["blocks", "decode"])
def test_a_cheating_volunteer_is_caught_before_its_result_is_shown_and_never_samples(
    name, local, tmp_path, where, monkeypatch
):
    """A route of fleet workers alone may sample, so each round is looked at."""
    sampled_with_volunteers = []
    take = Results.take

    def record(results, route, sent):
        if any(hop.worker in ids for hop in route.hops):
            sampled_with_volunteers.append(sent.result.HasField("samples"))
        take(results, route, sent)

    monkeypatch.setattr(Results, "take", record)
    cheat = Cheat(where, "noise")
    with Serving(name, tmp_path, [{"max_blocks": 2, "delay": 0.005}] * 2, checks={"rate": 1}) as serving:
        ids = [serving.volunteer(max_blocks=2, **options)[1] for options in ({"cheat": cheat}, {})]
        with FrontEnd(serving) as front_end:
            assert_unbroken(front_end, local, prompts=PROMPTS[:2], count=6)
            assert cheat.fired(tmp_path) and front_end.client._failed_checks == {ids[0]}
            assert ids[1] in front_end.client._checked and set(sampled_with_volunteers) == {False}


def test_a_volunteer_that_withholds_its_answers_is_left(name, local, tmp_path):
    cheat = Cheat("withholding", "flip")
    with Serving(name, tmp_path, [{"max_blocks": 4, "delay": 0.005}], timeouts={"hang": 3}) as serving:
        serving.volunteer(max_blocks=4, cheat=cheat)
        with FrontEnd(serving) as front_end:
            assert_unbroken(front_end, local, prompts=PROMPTS[:1], count=3)
            assert cheat.fired(tmp_path) and front_end.stats.failovers


@pytest.mark.parametrize("fault", [None, Fault("send:Pages", "drop", always=True), Fault("send:Pages", "kill")])
def test_prefill_workers_hand_over_their_pages_and_a_replay_stands_in(name, local, tmp_path, fault):
    with Serving(name, tmp_path, [2] * 4, [fault] if fault else [], prefill_workers=2) as serving:
        members = serving.coordinator.plane.view.members
        eventually(lambda: sum(member.is_prefill and bool(member.blocks) for member in list(members.values())) == 2)
        decoders = {id for id, member in members.items() if not member.is_prefill}
        with FrontEnd(serving) as front_end:
            prompt = random_prompt(300)
            reply = front_end.submit(prompt, pause_at=1).until(1)
            assert set(front_end.routes()[0]) == decoders
            reply.handle.resume()
            assert reply.wait().tokens() == greedy(local, prompt)
            assert front_end.stats.moved_pages == (0 if fault else 18)
            again = front_end.submit(prompt, 1).wait()
            assert again.outputs[-1].cached_tokens == 288 and front_end.stats.moved_pages <= 18
            assert_nothing_leaks(serving)


def test_a_prompt_goes_where_its_prefix_is(name, tmp_path):
    with Serving(name, tmp_path, [4] * 3) as serving, FrontEnd(serving) as front_end:
        prompts = [random_prompt(1500, seed) for seed in range(3)]
        for worker, prompt in zip(serving.fleet.processes, prompts, strict=True):
            front_end.client.allowed_workers = [worker]
            front_end.submit(prompt, 1).wait()
        front_end.client.allowed_workers = None
        # Measured speeds differ by chance, so the map stops here, with equal ones.
        watcher = front_end.client._watcher
        watcher._update = lambda _: None
        load = sv.Occupancy(block_seconds=0.1, token_seconds=0.1)
        members = watcher.members.items()
        watcher.members = {id: pb.WorkerInfo(machine=m.machine, blocks=m.blocks, load=load) for id, m in members}
        assert [front_end.submit([*prompt, 1], 1).wait().outputs[-1].cached_tokens for prompt in prompts] == [1488] * 3


def test_rounds_get_through_between_the_blocks_of_a_fine_tuning_pass(name, tmp_path):
    worker = {"max_blocks": 4, "turn_seconds": 0, "delay": 0.02, "calls": tmp_path / "calls"}
    with Serving(name, tmp_path, [worker]) as serving, FrontEnd(serving) as front_end:
        config = lora(target_modules="all-linear")
        models = adapted(serving.model(), config), adapted(load_local(name), config)
        front_end.submit([1], 2000).until(1)

        def has_interleaved():
            """A call has one forward pass, so a token between two of its turns has come in the middle of it."""
            worker["calls"].write_text("")
            assert_same_gradients(*models, batch(1))
            return "pass decode pass" in worker["calls"].read_text()

        assert eventually(has_interleaved)


def test_pages_are_refused_by_a_session_of_another_owner(name, local, tmp_path, monkeypatch):
    send = WorkerConnection.send
    owners = iter("ab")

    def send_for_two_owners(connection, request, *tensors, **options):
        if isinstance(request, sv.OpenSession) and request.is_for_rounds:
            request.owner = next(owners, "b")
        send(connection, request, *tensors, **options)

    with Serving(name, tmp_path, [4, 4], prefill_workers=1) as serving, FrontEnd(serving) as front_end:
        eventually(lambda: any(each.is_prefill for each in front_end.client._watcher.members.values()))
        monkeypatch.setattr(WorkerConnection, "send", send_for_two_owners)
        reply = front_end.submit(prompt := random_prompt(300), 3).wait()
        assert reply.tokens() == greedy(local, prompt, 3) and not front_end.stats.moved_pages
        assert next(owners, None) is None
