"""A request that the SDK would never send gets a clear answer, and harms no other session."""

import hashlib
import queue
import secrets

import pytest
import torch

from swarm.client.client import Client
from swarm.client.retry import RetryState
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.rounds import LOST, Entry, decode_entries, encode_entries
from swarm.wire.serving_codec import encode_positions
from tests.support.sampling_cases import plain_rows
from tests.support.serving_swarm import Serving, load_local, prompts
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import DEADLINE, eventually

pytestmark = pytest.mark.slow
SPAN = sv.Span(first=0, end=4)
HIDDEN = torch.ones(1, 2, 32)
POSITIONS = encode_positions(torch.tensor([[0, 1]]), None, 0)
ENTRY = Entry(sequence=1, start=0, asked=2, keep=0, limit=2, wanted=1, length=2, reused=2)
INVALID = sv.Refusal.INVALID
UNKNOWN = sv.Refusal.UNKNOWN


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    with Serving(save_tiny_model(folder / "model"), folder, [4]) as serving:
        yield serving


@pytest.fixture(autouse=True)
def bystander(serving):
    """A session that is open before each test, and goes on from the same cache after it."""
    model = serving.model()
    local = load_local(serving.name)
    with model.inference_session() as session:
        ids = model.generate(**prompts(1), max_new_tokens=3)
        (hop,) = session.layers[0].session._sessions[0]._hops
        cache = hop.id
        yield hop
        assert torch.equal(model.generate(ids, max_new_tokens=5), local.generate(ids, max_new_tokens=5))
        assert session.layers[0].session._sessions[0]._hops[0].id == cache
    model.swarm.close()


class Raw:
    def __init__(self, serving):
        self.client = Client(serving.invite)
        self.id = secrets.token_bytes(16)
        self.inbox = queue.SimpleQueue()
        ((self.connection, _),) = self.client.route(range(4), RetryState(), None)

    def ask(self, request, *tensors, id=None):
        self.connection.expect(id or self.id, self.inbox)
        self.connection.send(request, *tensors)
        return self.inbox.get(timeout=DEADLINE).message

    def open(self, **changes):
        return self.ask(sv.OpenSession(**{"id": self.id, "span": SPAN, "rows": 1, "tokens": 2} | changes))

    def step(self, hidden=HIDDEN, id=None, **changes):
        step = sv.SessionStep(
            **{"number": 1, "hops": [{"id": id or self.id}], "positions_and_mask": POSITIONS} | changes
        )
        return self.ask(step, hidden, id=id)

    def open_route(self, **changes):
        fields = {"id": self.id, "span": SPAN, "sessions": bytes(8), "is_last": True, "samples": True}
        return self.ask(sv.OpenRoute(**fields | changes))

    def round(self, hidden=HIDDEN[0], entry=ENTRY, rows=None, **changes):
        self.open_route()
        fields = {"id": self.id, "number": 1, "entries": encode_entries([entry])}
        if rows is not None:
            fields["sampling"] = sv.Sampling(rows=rows.tobytes())
        return self.ask(sv.Round(**fields | changes), hidden)

    def with_adapter(self, *entries):
        flat = torch.zeros(sum(torch.Size(e["shape"]).numel() for e in entries))
        adapter = sv.AdapterSpec(entries=entries)
        adapter.hash = hashlib.sha256(adapter.SerializeToString() + flat.numpy().tobytes()).digest()
        return self.ask(
            sv.UncachedPass(id=self.id, span=SPAN, positions_and_mask=POSITIONS, adapter=adapter), HIDDEN, flat
        )


def pair(name, a, b):
    return {"kind": "lora_a", "name": name, "shape": a}, {"kind": "lora_b", "name": name, "shape": b}


@pytest.mark.parametrize(
    ("request_", "cause", "text"),
    [
        (lambda raw: raw.step(), UNKNOWN, "no such session"),
        (lambda raw: raw.ask(sv.Gradient(id=raw.id), HIDDEN), UNKNOWN, "does not have that pass"),
        (lambda raw: raw.open(adapter={"hash": b"x"}), UNKNOWN, "does not have the adapter"),
        (lambda raw: raw.open(span={"first": 2, "end": 9}), INVALID, "no blocks 2 to 8"),
        (lambda raw: raw.open(rows=4096, tokens=1 << 31), sv.Refusal.TOO_LARGE, "it needs"),
        (lambda raw: raw.open() and raw.step(start=1), UNKNOWN, "the cache ends at 0"),
        (lambda raw: raw.open() and raw.step(torch.ones(1, 2, 31)), INVALID, "[rows, tokens, 32]"),
        (lambda raw: raw.open() and raw.step(HIDDEN.half()), INVALID, "float32"),
        (lambda raw: raw.open() and raw.step(torch.ones(1, 3, 32)), INVALID, "positions do not match"),
        (
            lambda raw: raw.open() and raw.step(positions_and_mask=encode_positions(torch.tensor([[0, 64]]), None, 0)),
            INVALID,
            "context of 64",
        ),
        (lambda raw: raw.open() and raw.step(reorders=[{"number": 1, "rows": [1]}]), INVALID, "names a row"),
        (lambda raw: raw.with_adapter(*pair("nothing", [1, 32], [32, 1])), INVALID, "does not fit"),
        (lambda raw: raw.with_adapter(*pair("mlp.up_proj", [1, 32], [32, 1])), INVALID, "wrong shape"),
        (lambda raw: raw.with_adapter({"kind": "lora_a", "shape": [1]}), INVALID, "stray tensor"),
        (lambda raw: raw.open(is_for_rounds=True) and raw.step(), INVALID, "only rounds"),
        (lambda raw: raw.open(is_for_rounds=True, rows=2), INVALID, "one row"),
        (lambda raw: raw.open() and raw.ask(sv.MovePages(id=raw.id)), INVALID, "session in rounds"),
        (lambda raw: raw.open_route(sessions=b""), INVALID, "8 bytes"),
        (lambda raw: raw.open_route(is_last=False), INVALID, "only the last hop"),
        (lambda raw: raw.round(entries=b"x"), INVALID, "cut short"),
        (lambda raw: raw.round(entries=encode_entries([ENTRY] * 2)), INVALID, "different sequences"),
        (lambda raw: raw.round(entry=ENTRY._replace(start=-1)), INVALID, "out of range"),
        (lambda raw: raw.round(entry=ENTRY._replace(asked=2**31 - 1)), INVALID, "at most 4096 tokens"),
        (lambda raw: raw.round(entry=ENTRY._replace(start=2**31 - 1)), INVALID, "context of 64"),
        (lambda raw: raw.round(torch.ones(3, 32)), INVALID, "32 values for each"),
        (lambda raw: raw.round(HIDDEN[0].half()), INVALID, "float32"),
        (lambda raw: raw.round(rows=plain_rows(2)), INVALID, "parameters for each"),
        (lambda raw: raw.round(rows=plain_rows(1, given=10**6)), INVALID, "out of range"),
        (lambda raw: raw.round(rows=plain_rows(1, mask=0)), INVALID, "mask that is missing"),
    ],
)
def test_a_wrong_request_is_refused(serving, request_, cause, text):
    refusal = request_(Raw(serving))
    assert (refusal.cause, text in refusal.text) == (cause, True), refusal


def test_an_oversized_tensor_ends_only_its_own_stream(serving):
    raw = Raw(serving)
    header = pb.PeerMessage(step=sv.SessionStep(), tensors=[{"dtype": "float32", "shape": [1 << 20, 1 << 10, 32]}])
    frames = queue.SimpleQueue()
    frames.put(pb.Frame(header=header))
    call = raw.client.channel.relay(iter(frames.get, None), to=raw.connection.peer.id)
    assert "above the limit" in next(call).header.refusal.text
    frames.put(None)


def test_a_tensor_beyond_a_workers_memory_is_passed_over(tmp_path):
    with Serving(save_tiny_model(tmp_path / "model"), tmp_path, [{"memory": 2_000_000}]) as small:
        raw = Raw(small)
        assert raw.ask(sv.UncachedPass(id=raw.id), torch.zeros(1, 1 << 15, 32)).cause == sv.Refusal.TOO_LARGE
        assert isinstance(raw.open(), sv.Output)


def test_a_client_cannot_reach_anothers_session_or_send_a_workers_messages(serving, bystander):
    raw = Raw(serving)
    assert raw.step(id=bystander.id, number=99).cause == UNKNOWN
    raw.connection.send(sv.Close(id=bystander.id))
    raw.connection.send(pb.Backward(), HIDDEN)
    assert eventually(lambda: "cannot send a Backward" in raw.connection.failure)


def test_a_round_cannot_reach_anothers_session_or_circle_for_ever(serving, bystander):
    raw = Raw(serving)
    itself = sv.Hop(peer=raw.connection.peer, id=raw.id)
    raw.open_route(sessions=bystander.id[:8], next=itself, copies=True, is_last=False, samples=False)
    entries = encode_entries([ENTRY._replace(sequence=int.from_bytes(bystander.id[8:]))])
    answer = raw.ask(sv.Round(id=raw.id, number=99, entries=entries), HIDDEN[0])
    assert decode_entries(answer.entries)[["length", "cause"]].tolist() == [(0, LOST)]
    assert all(isinstance(raw.ask(sv.FindRound(id=raw.id, number=99)), sv.FindRound) for _ in range(3))


def test_an_old_or_repeated_step_is_ignored_and_a_reorder_applies_once(serving):
    raw = Raw(serving)
    hidden = torch.randn(2, 2, 32)
    swap = [{"number": 1, "rows": [1, 0]}]
    raw.open(rows=2)
    raw.step(hidden, number=5, positions_and_mask=encode_positions(torch.tensor([[0, 1]] * 2), None, 0))
    later = {
        "hops": [{"id": raw.id}],
        "start": 2,
        "positions_and_mask": encode_positions(torch.tensor([[2, 3]] * 2), None, 0),
    }
    for number in (4, 5, 6, 7):
        raw.connection.send(sv.SessionStep(number=number, reorders=swap, **later), hidden)
    results = [raw.inbox.get(timeout=DEADLINE) for _ in range(2)]
    assert [answer.message.number for answer in results] == [6, 7]
    assert torch.equal(results[0].tensors[0], results[1].tensors[0])
