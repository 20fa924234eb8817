"""Links between two ends in one process: what arrives, which kind is chosen, and what follows a failure."""

import os
import queue
import threading
from contextlib import suppress

import pytest
import torch

from swarm.settings import parse_settings
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import WORKER, CertificateAuthority
from swarm.wire.frames import Deferred
from swarm.wire.int8_codec import decode_int8, encode_int8
from swarm.wire.links import collective, encrypted_stream, handshake
from swarm.wire.links.collective import CollectiveLink
from swarm.wire.links.link import Link
from swarm.worker.net import link_sender, link_setup, peer_streams
from swarm.worker.net.link_setup import LinkRefused, link_kinds
from tests.support.link_ends import End
from tests.support.training_swarm import eventually

KINDS = "gloo", "shm", "stream"
AUTHORITY = CertificateAuthority(CertificateAuthority.generate())
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def end():
    ends = []

    def make(kinds=KINDS, **options):
        ends.append(End(AUTHORITY, f"w-{len(ends)}", kinds, **options))
        return ends[-1]

    yield make
    for each in ends:
        each.close()


def delivered(sender, receiver, payloads):
    for number, payload in enumerate(payloads):
        sender.streams.send(receiver.peer, pb.Sum(bucket=number), payload)
    received = [receiver.messages.get(timeout=30) for _ in payloads]
    return [payload for _, payload in sorted(received, key=lambda pair: pair[0].bucket)]


def descriptors():
    targets = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            targets.add(os.readlink(f"/proc/self/fd/{name}"))
    return {target for target in targets if target.startswith(("socket:", "/memfd:"))}


@pytest.mark.parametrize(("kind", "is_trusted"), [*((kind, False) for kind in KINDS), ("gloo", True)])
def test_every_payload_arrives_intact_and_stays_so(end, kind, is_trusted, monkeypatch):
    monkeypatch.setattr(encrypted_stream, "RECORDS_PER_KEY", 5)
    sender = end([kind], trusts_network=is_trusted)
    receiver = end(trusts_network=is_trusted)
    assert sender.streams.link_kind(receiver.peer) == ""
    assert sender.open(receiver.peer) == kind
    wide = torch.randn(3, 2, 200)
    tensors = [torch.randn(1000) for _ in range(9)]  # They outnumber the slots, so each slot is used again.
    tensors += [torch.randn(5_000_001), wide.bfloat16(), wide.transpose(0, 2), wide[0, 0, ::300], wide[0, 0, 0]]
    tensors += [torch.empty(0, 4)]
    others = [None, encode_int8(wide), Deferred(wide.nbytes, lambda: wide)]
    expected = [*tensors, None, decode_int8(encode_int8(wide)), wide]
    torch.testing.assert_close(delivered(sender, receiver, tensors + others), expected, rtol=0, atol=0)
    route = pb.Forward(tokens=pb.Tokens(ids=os.urandom(1_500_000)))
    sender.streams.send(receiver.peer, route, wide)
    message, payload = receiver.messages.get(timeout=30)
    assert message == route and torch.equal(payload, wide)
    assert receiver.activity > len(expected) and sender.reports.empty()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["shm", "stream"])
def test_a_gpus_tensor_is_sent_after_its_kernels_and_arrives_on_the_gpu(end, kind):
    sender = end([kind], device="cuda:0")
    receiver = end(device="cuda:0")
    assert sender.open(receiver.peer) == kind
    tensors = [torch.zeros(size, device="cuda:0") for size in (1000, 5_000_000)]
    for _ in range(200):
        for tensor in tensors:
            tensor.add_(1)
    torch.testing.assert_close(delivered(sender, receiver, tensors), tensors, rtol=0, atol=0)


def test_workers_in_a_group_with_each_other_all_send_at_once(end):
    ends = [end() for _ in range(3)]
    pairs = [(sender, receiver) for sender in ends for receiver in ends if sender is not receiver]
    assert {sender.open(receiver.peer) for sender, receiver in pairs} == {"gloo"}
    for _ in range(20):
        for sender, receiver in pairs:
            sender.streams.send(receiver.peer, pb.Sum(), torch.ones(10_000))
    for each in ends:
        assert sum(each.messages.get(timeout=30)[1].sum() for _ in range(40)) == 400_000


@every_kind
def test_a_broken_link_is_reported_and_opened_again(end, kind, monkeypatch):
    monkeypatch.setattr(peer_streams, "_PROBE_SECONDS", 0)
    sender = end([kind])
    receiver = end()
    assert sender.open(receiver.peer) == kind
    with monkeypatch.context() as patch:
        patch.setattr(Link, "send", lambda link, *_: link.interrupt() or link.write(b"", None))
        sender.streams.send(receiver.peer, pb.Sum(), None)
        assert sender.reports.get(timeout=30) == pb.Unreachable(worker=receiver.peer.id)
    assert sender.open(receiver.peer) == "relay"
    eventually(lambda: sender.open(receiver.peer) == kind)
    assert delivered(sender, receiver, [torch.ones(3)])[0].tolist() == [1, 1, 1]


@every_kind
def test_a_closed_link_leaves_no_descriptor_or_mapping(end, kind):
    sender = end([kind])
    receiver = end()
    open_link = sender.call(receiver.peer, "OpenLink")
    list(open_link(pb.LinkRequest()))  # The channel connects.
    before = descriptors()
    link, call = sender.setup.dial(open_link, receiver.peer, kind)
    link.send(pb.Sum(), torch.ones(3))
    receiver.messages.get(timeout=30)
    assert descriptors() - before
    link.close()
    assert list(call) == []
    eventually(lambda: descriptors() <= before)
    with open("/proc/self/maps") as maps:
        assert "swarm-link" not in maps.read()


@every_kind
def test_a_message_above_the_limit_is_complained_of(end, kind):
    sender = end([kind])
    receiver = end()
    receiver.push_limit = 100
    assert sender.open(receiver.peer) == kind
    sender.streams.send(receiver.peer, pb.Sum(), torch.ones(26))
    assert "above the limit of 100" in receiver.reports.get(timeout=30).what
    assert sender.reports.get(timeout=30).worker == receiver.peer.id and receiver.messages.empty()


@every_kind
def test_a_receiver_with_a_backlog_is_not_read_from(end, kind):
    sender = end([kind])
    receiver = end()
    jobs = queue.SimpleQueue()
    receiver.post = jobs.put
    assert sender.open(receiver.peer) == kind
    for _ in range(20):
        sender.streams.send(receiver.peer, pb.Sum(), torch.ones(3))
    eventually(lambda: jobs.qsize() >= 5)
    for _ in range(20):
        assert jobs.qsize() <= 5  # Four of the largest size fill the backlog, and one more has been read.
        jobs.get(timeout=30)()


def test_a_group_that_fails_to_form_gives_way_to_shared_memory(end, monkeypatch):
    def fail(link):
        raise RuntimeError("injected: no communicator")

    logged = []
    monkeypatch.setattr(CollectiveLink, "_launch", lambda link, body: fail(link))
    monkeypatch.setattr(link_sender, "log_exception", lambda error, doing: logged.append(str(error)))
    sender = end()
    receiver = end()
    assert sender.open(receiver.peer) == "shm"
    assert "injected" in logged[0] and sender.reports.empty()


def test_on_another_node_only_a_trusted_network_takes_a_group(end, monkeypatch):
    monkeypatch.setattr(handshake, "_local_address", lambda secret: f"\0swarm-{os.urandom(16).hex()}")
    assert end().open(end().peer) == "stream"
    assert end(trusts_network=True).open(end().peer) == "stream"
    assert end().open(end(trusts_network=True).peer) == "stream"
    assert end(trusts_network=True).open(end(trusts_network=True).peer) == "gloo"


def test_workers_that_share_a_card_refuse_nccl(end, monkeypatch):
    monkeypatch.setattr(link_setup, "card_of", lambda device: "GPU-1")
    sender = end(["nccl"])
    receiver = end(["nccl"])
    with pytest.raises(LinkRefused, match="share a card"):
        sender.setup.dial(sender.call(receiver.peer, "OpenLink"), receiver.peer, "nccl")


@pytest.mark.parametrize("volunteer", ["sender", "receiver"])
def test_a_volunteer_gets_only_the_encrypted_stream_whatever_it_asks_for(end, volunteer):
    ends = {"sender": end(trusts_network=True), "receiver": end(trusts_network=True)}
    ends[volunteer] = end(role=WORKER, trusts_network=True)
    assert ends["sender"].open(ends["receiver"].peer) == "stream"


def test_messages_take_grpc_while_a_firewall_holds_up_the_stream(end, monkeypatch):
    gives_up = threading.Event()

    def blocked(*_):
        gives_up.wait(30)
        raise TimeoutError

    monkeypatch.setattr(handshake, "dial", blocked)
    sender = end(["stream"])
    receiver = end()
    assert delivered(sender, receiver, [torch.ones(1)])[0] == 1
    assert sender.streams.link_kind(receiver.peer) == ""
    gives_up.set()
    assert sender.open(receiver.peer) == "grpc" and sender.reports.empty()


def test_a_lasting_backlog_adds_connections_up_to_a_limit(end, monkeypatch):
    monkeypatch.setattr(link_sender, "BACKLOG_SECONDS", 0)
    monkeypatch.setattr(link_sender, "FAST_BYTES_PER_SECOND", 0)
    used = set()
    send = Link.send
    monkeypatch.setattr(Link, "send", lambda link, *item: used.add(link) or send(link, *item))
    sender = end(["stream"])
    receiver = end()
    assert sender.open(receiver.peer) == "stream"

    def burst():
        tensors = [torch.full((50_000,), float(number)) for number in range(50)]
        assert all(map(torch.equal, delivered(sender, receiver, tensors), tensors))
        return len(used) >= link_sender.MOST_CONNECTIONS

    eventually(burst)
    assert burst() and len(used) == link_sender.MOST_CONNECTIONS


@pytest.mark.parametrize(
    ("transport", "device", "is_volunteer", "expected"),
    [
        ("auto", "cpu", False, "shm stream"),
        ("auto", "cuda", False, "nccl shm stream"),
        ("auto", "cuda", True, "stream"),
        ("collective", "cpu", False, "gloo shm stream"),
        ("shm", "cuda", False, "shm stream"),
        ("stream", "cuda", False, "stream"),
        ("grpc", "cuda", False, ""),
    ],
)
def test_the_run_file_names_the_first_kind_to_try(transport, device, is_volunteer, expected, monkeypatch):
    monkeypatch.setattr(collective.dist, "is_nccl_available", lambda: True)
    values = {"model": "m", "data": {"path": "d"}, "steps": 1, "output": "o", "transport": transport}
    assert link_kinds(parse_settings(values).transport, torch.device(device), is_volunteer) == tuple(expected.split())
