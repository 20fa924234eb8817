"""API keys: their store, their limits and their shares of the swarm, without a network."""

import asyncio
import random
import threading
from contextlib import AsyncExitStack, ExitStack, suppress
from types import SimpleNamespace

import pytest

from swarm.coordinator.serving import front_ends
from swarm.coordinator.serving.key_store import KeyStore
from swarm.coordinator.state_dir import StateDir
from swarm.errors import InputError
from swarm.web.api import bodies
from swarm.web.api.errors import ApiError
from swarm.web.control.admission import Admission
from swarm.web.control.fair_executor import FairExecutor
from swarm.web.control.keys import Key, KeyCache, LimitExceeded
from swarm.wire import api_pb2 as api
from swarm.wire.api_keys import proof_of
from swarm.wire.auth.pki import Caller


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path, "")


def report(store, front_end, proof, **total):
    store.add_usage(Caller(front_end, "client", "connect-1", 0), [api.KeyUsage(proof=proof, total=total)])


def test_neither_the_folder_nor_a_front_end_learns_what_would_pass_for_a_key(state):
    store = KeyStore(state)
    secret = store.create("ada", api.KeyLimits())
    (given,) = store.for_front_ends()
    stored = (state.folder / "keys.json").read_text()
    assert secret not in stored and proof_of(secret).hex() not in stored and b"ada" not in given.SerializeToString()
    cache = KeyCache()
    cache.update([given])
    assert cache.find(secret) and not any(map(cache.find, ("", given.verifier.hex(), secret[:-1], "\ud800")))
    report(store, "c-1", given.verifier, requests=5)
    assert store.usage_by_name() == []
    report(store, "c-1", proof_of(secret), requests=5)
    assert [(key.usage.requests, key.invites) for key in store.describe()] == [(5, ["connect-1"])]


def test_usage_counts_once_through_repeats_late_reports_and_crashes(state):
    store = KeyStore(state)
    proof = proof_of(store.create("ada", api.KeyLimits()))
    rng = random.Random(0)
    totals = {"c-1": [0], "c-2": [0]}
    for _ in range(400):
        front_end, sent = rng.choice(list(totals.items()))
        sent.append(sent[-1] + rng.randint(0, 9))
        report(store, front_end, proof, prompt_tokens=rng.choice(sent[-3:]))
        if rng.random() < 0.03:
            store.save()
        if rng.random() < 0.05:
            store = KeyStore(state)
    for front_end, sent in totals.items():
        report(store, front_end, proof, prompt_tokens=sent[-1])
    assert store.describe()[0].usage.prompt_tokens == sum(sent[-1] for sent in totals.values())


def test_a_name_is_free_again_once_its_key_is_revoked(state):
    store = KeyStore(state)
    first = store.create("ada", api.KeyLimits())
    for name in ("ada", "", "-x", "a b", "a\n", "x" * 65):
        with pytest.raises(InputError):
            store.create(name, api.KeyLimits())
    store.revoke("ada")
    with pytest.raises(InputError, match="no key named 'ada'"):
        store.revoke("ada")
    second = store.create("ada", api.KeyLimits(concurrency=2))
    store = KeyStore(state)
    assert [key.limits.concurrency for key in store.for_front_ends()] == [2]
    for secret in (first, second):
        report(store, "c-1", proof_of(secret), requests=2)
    assert [(row["key"], row["requests"]) for row in store.usage_by_name()] == [("ada", 4)]


def test_with_a_full_disk_no_key_is_made_but_one_is_revoked(state, monkeypatch):
    store = KeyStore(state)
    store.create("ada", api.KeyLimits())

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(state, "write", full)
        store.revoke("ada")
        for change in (lambda: store.create("bob", api.KeyLimits()), store.save):
            with pytest.raises(OSError, match="No space"):
                change()
    assert store.for_front_ends() == []
    store.save()
    assert KeyStore(state).for_front_ends() == []


def test_a_damaged_file_of_keys_stops_the_start(state):
    state.write("keys.json", b'{"keys": {"zz": {"name": "ada", "created": 1}}}')
    with pytest.raises(InputError, match="cannot use the state folder"):
        KeyStore(state)


def ask(key, tokens=0):
    """The seconds to wait, or 0 if the request ran."""
    try:
        with key.request(print):
            key.count_tokens(tokens, 0)
    except LimitExceeded as refusal:
        return refusal.retry_after
    return 0


def test_rates_allow_a_minutes_burst_and_say_when_to_come_back():
    now = [0.0]
    key = Key("k", api.KeyLimits(requests_per_minute=3), lambda: now[0])
    now[0] += 3600
    assert [ask(key) for _ in range(5)] == [0, 0, 0, 20, 20]
    now[0] += 20
    assert [ask(key), ask(key)] == [0, 20] and (key.usage["requests"], key.usage["refused"]) == (7, 3)

    key = Key("k", api.KeyLimits(tokens_per_minute=60), lambda: now[0])
    assert [ask(key, 89), ask(key)] == [0, 30]
    now[0] += 30
    assert ask(key) == 0


def test_concurrency_and_revocation_concern_only_open_requests():
    key = Key("k", api.KeyLimits(concurrency=1))
    ended = []
    with key.request(lambda: ended.append("first")):
        assert ask(key)
    with key.request(lambda: ended.append("second")):
        key.revoke()
    with key.request(lambda: ended.append("late")):
        assert ended == ["second", "late"]


def flood(admission, owner, held):
    with suppress(LimitExceeded):
        while True:
            stack = ExitStack()
            stack.enter_context(admission.hold(owner, 1))
            held.append((owner, stack))


@pytest.mark.parametrize("limit", [1, 2, 3, 8, 256])
def test_a_flood_leaves_room_for_another_key_unless_there_is_none(limit):
    alone = Admission(limit, lambda: False)
    flood(alone, "a", kept := [])
    assert alone.running == alone.most == limit
    shared = Admission(limit, lambda: True)
    flood(shared, "a", kept)
    assert shared.running == shared.most == max(1, limit * 7 // 8)
    if limit > 1:
        shared.check("b", 1)


def test_busy_keys_come_to_equal_shares_though_one_always_asks_first():
    admission = Admission(256, lambda: True)
    held = []
    for _ in range(2000):
        for owner in "abc":
            flood(admission, owner, held)
        admission.check("d", 1)
        held.pop(0)[1].close()
    assert all(76 <= sum(each == owner for each, _ in held) <= 86 for owner in "abc")


def test_a_keys_job_does_not_wait_behind_all_of_anothers():
    async def order_of_jobs():
        executor = FairExecutor(1, "test")
        gate = threading.Event()
        order = []
        jobs = [
            asyncio.create_task(executor.run(owner, lambda owner=owner: gate.wait() and order.append(owner)))
            for owner in "aaaaab"
        ]
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(*jobs)
        executor.close()
        return "".join(order)

    assert asyncio.run(order_of_jobs()) == "abaaaa"


def test_a_keys_large_bodies_leave_memory_for_anothers(monkeypatch):
    monkeypatch.setattr(bodies, "_MAX_HELD_BYTES", 16 << 20)

    def upload():
        pieces = [bytes(1 << 20)]

        async def readany():
            return pieces.pop()

        return SimpleNamespace(content_length=0, content=SimpleNamespace(at_eof=lambda: not pieces, readany=readany))

    async def fill():
        reader = bodies.BodyReader()
        async with AsyncExitStack() as held:
            for _ in range(14):
                await held.enter_async_context(reader.read(upload(), "a"))
            with pytest.raises(ApiError, match="its share"):
                await held.enter_async_context(reader.read(upload(), "a"))
            return await held.enter_async_context(reader.read(upload(), "b"))

    assert len(asyncio.run(fill())) == 1 << 20


def test_a_front_end_that_falls_silent_is_missed_unless_it_said_goodbye(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(front_ends, "time", SimpleNamespace(monotonic=lambda: now[0]))
    known = front_ends.FrontEnds(api.ApiConfig)
    for id, is_last in (("cut-off", False), ("stopped", False), ("stopped", True), ("stopped", False)):
        known.exchange(id, api.FrontEndReport(waiting=3, is_last=is_last))
    assert known.await_config(0).unconfirmed == 1 and not known.missed()
    now[0] += 4
    assert known.reports() == [] and known.missed() == 1
    known.exchange("cut-off", api.FrontEndReport())
    assert len(known.reports()) == 1 and not known.missed()


def test_a_job_whose_caller_left_keeps_its_place_and_leaves_a_thread_to_other_keys():
    async def scenario():
        executor = FairExecutor(2, "test")
        has_begun = threading.Event()
        may_end = threading.Event()
        order = []
        abandoned = asyncio.create_task(executor.run("busy", lambda: (has_begun.set(), may_end.wait(60))))
        assert await asyncio.to_thread(has_begun.wait, 60)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        waiting = asyncio.create_task(executor.run("busy", order.append, "busy"))
        await asyncio.sleep(0)
        await executor.run("other", order.append, "other")
        may_end.set()
        await waiting
        executor.close()
        return order

    assert asyncio.run(scenario()) == ["other", "busy"]
