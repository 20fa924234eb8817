"""Invites, roles and TLS."""

import json
import queue
import re
import socket
import stat
import time

import grpc
import pytest
import torch

from swarm import InputError, MissingBlocks, SwarmError
from swarm.coordinator.access import AccessManager
from swarm.coordinator.state_dir import LOCAL_OPERATOR, StateDir
from swarm.errors import without_secrets
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import (
    COORDINATOR,
    Caller,
    CertificateAuthority,
    Credentials,
    new_key,
    parse_invite,
    public_der,
)
from swarm.wire.channels import VERSION, dial, signed
from swarm.wire.coordinator_channel import CoordinatorChannel, NoAnswer, Refused, enroll
from swarm.worker.net.peer_streams import PeerStreams
from tests.support.cli import swarm
from tests.support.serving_swarm import Serving, prompts
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import eventually

pytestmark = pytest.mark.slow
Code = grpc.StatusCode
METHODS = [
    f"{service.full_name}/{method.name}"
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
# Written out again here, so that a change of anybody's rights has to be made twice.
RIGHTS = {
    "worker": "Enroll Describe Watch Vouch Control Relay Listen Answer ReadModel ReadShard WriteShard Push OpenLink",
    "client": "Enroll Describe Watch Relay ReadModel Doubt Attach OpenLink Sync ReadAdapter ListAdapters",
    "operator": "Enroll Describe Watch Relay ReadModel Doubt Attach OpenLink Sync ReadAdapter ListAdapters "
    "Issue Revoke Remove "
    "CreateKey RevokeKey ListKeys AddAdapter RemoveAdapter",
}


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    name = save_tiny_model(folder / "model")
    (folder / "model" / "notes.txt").write_text("private")
    with Serving(name, folder, [4]) as serving:
        serving.access_manager = serving.coordinator.access_manager
        (serving.peer,) = (member.machine.peer for member in serving.coordinator.plane.view._members.values())
        yield serving


def issue(serving, role, seconds=0):
    return serving.access_manager.issue(access.InviteRequest(role=role, seconds=seconds))


def connect(invite):
    parsed = parse_invite(invite)
    return CoordinatorChannel(parsed.address, enroll(parsed))


def both_credentials(invite, credentials):
    parsed = parse_invite(invite)
    return lambda callee: (
        *signed(credentials, callee),
        ("swarm-grant-bin", parsed.grant),
        ("swarm-mac-bin", parsed.mac),
    )


def call(serving, method, metadata):
    """The status of a call with one empty message."""
    address, callee = (
        (serving.peer.address, serving.peer.id)
        if "Worker/" in method
        else (serving.access_manager.address, COORDINATOR)
    )
    with dial(address, serving.access_manager.state.authority.root, callee) as channel:
        stream = channel.stream_stream(f"/{method}")(iter([b""]), metadata=metadata(callee), timeout=20)
        try:
            next(stream, None)
        except grpc.RpcError as error:
            return error.code(), error.details()
        return Code.OK, ""


def forge(authority, role, expires=0):
    """An invite and a badge, without the checks of enrolment."""
    grant = access.Grant(id="invite-0", role=role, expires=expires)
    key = new_key()
    certificate = authority.certify(Caller("", role, grant.id, expires), "somebody", public_der(key))
    return both_credentials(authority.invite("127.0.0.1:1", grant), Credentials(authority.root, key, certificate))


@pytest.mark.parametrize("role", RIGHTS)
def test_every_rpc_refuses_every_bad_credential(serving, role):
    good, revoked = (issue(serving, role) for _ in range(2))
    credentials = {issued.invite: enroll(parse_invite(issued.invite)) for issued in (good, revoked)}
    own = credentials[good.invite]
    stolen = Credentials(credentials[good.invite].root, new_key(), credentials[good.invite].certificate)
    connect(serving.access_manager.invites["operator"]).revoke(revoked.grant.id)
    bad = {
        "missing": lambda callee: (VERSION,),
        "not from this swarm": forge(CertificateAuthority(CertificateAuthority.generate()), role),
        "expired": forge(serving.access_manager.state.authority, role, int(time.time()) - 1),
        "revoked": both_credentials(revoked.invite, credentials[revoked.invite]),
    }
    eventually(lambda: call(serving, "swarm.v1.Worker/Push", bad["revoked"])[0] == Code.UNAUTHENTICATED)
    assert len(METHODS) == 26
    for method in METHODS:
        for reason, metadata in bad.items():
            code, details = call(serving, method, metadata)
            assert code == Code.UNAUTHENTICATED and reason in details, (method, reason)
        for metadata in (lambda callee: signed(stolen, callee), lambda callee: signed(own, "somebody-else")):
            assert call(serving, method, metadata)[0] == Code.UNAUTHENTICATED
        code, _ = call(serving, method, both_credentials(good.invite, own))
        assert code != Code.UNAUTHENTICATED
        assert (code != Code.PERMISSION_DENIED) == (method.rpartition("/")[2] in RIGHTS[role].split()), method
        code, details = call(serving, method, lambda callee: (("swarm-protocol", "0"), *signed(own, callee)[1:]))
        assert code == Code.FAILED_PRECONDITION and "install swarm 0.1" in details


def test_nothing_is_spoken_in_the_clear_or_to_an_impostor(serving):
    for address in (serving.access_manager.address, serving.peer.address):
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(f"/{METHODS[0]}")(b"", timeout=10)
        assert refusal.value.code() == Code.UNAVAILABLE
    root = serving.access_manager.state.authority.root
    with dial(serving.peer.address, root, COORDINATOR) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(f"/{METHODS[0]}")(b"", timeout=10)
    assert refusal.value.code() == Code.UNAVAILABLE
    other = CertificateAuthority(CertificateAuthority.generate()).invite(
        serving.access_manager.address, access.Grant(id="x", role="client")
    )
    with pytest.raises(NoAnswer, match="not the swarm that issued this invite"):
        enroll(parse_invite(other))
    raised = parse_invite(serving.invite)
    raised.grant = access.Grant(id="connect-1", role="operator").SerializeToString()
    with pytest.raises(Refused, match="not from this swarm"):
        enroll(raised)


def test_a_worker_speaks_only_for_itself_and_gets_no_address_but_its_own(serving):
    line = CoordinatorChannel(serving.access_manager.address, enroll(parse_invite(serving.join), id=serving.peer.id))
    assert line.credentials.id != serving.peer.id
    host, _, port = serving.peer.address.rpartition(":")
    assert line.sign_address(access.Listening(host=host, port=int(port))).address == ""
    unsealed = access.Peer(id=line.credentials.id, address=serving.peer.address)
    for peer in (serving.peer, unsealed):
        reports = queue.SimpleQueue()
        reports.put(pb.Report(hello=pb.Hello(machine=pb.Machine(peer=peer, precision="fp32", capacity=1))))
        assert list(line.control(iter(reports.get, None))) == []
        reports.put(None)
    assert list(serving.status()) == [serving.peer.id] and not serving.events.of("worker", state="lost")


def test_an_address_without_a_signature_is_never_dialled(serving):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        lost = queue.SimpleQueue()
        links = PeerStreams(connect(serving.join), 5, lost.put)
        links.send(
            access.Peer(id="w-1", address=f"127.0.0.1:{bait.getsockname()[1]}", signature=serving.peer.signature),
            pb.Sum(),
            None,
        )
        assert lost.get(timeout=30) == "w-1"
        links.close()
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_only_the_models_own_files_can_be_read(serving):
    line = connect(serving.join)
    origin = line.describe().origin.id
    config = line.read_model(pb.FileRequest(file="config.json", length=1 << 20, origin=origin))
    assert json.loads(config.data)["model_type"] == "llama"
    with pytest.raises(Refused, match="now has another model"):
        line.read_model(pb.FileRequest(file="config.json", length=8, origin="an earlier one"))
    for file in (
        "notes.txt",
        "../state/identity.pem",
        str(serving.folder / "state/identity.pem"),
        "../model/model.safetensors",
    ):
        assert not line.read_model(pb.FileRequest(file=file, length=100, origin=origin)).HasField("size")
    assert str(serving.folder).encode() not in line.describe().SerializeToString()


def test_the_operator_issues_revokes_and_removes(serving):
    state = "--state", serving.folder / "state"
    issued = json.loads(swarm("invite", "--expires", "2h", "--json", *state).stdout)
    assert issued["role"] == "worker" and 7100 < issued["expires"] - time.time() <= 7201
    (first, id), (second, _) = (serving.volunteer(invite=issued["invite"]) for _ in range(2))
    assert serving.status()[id]["invite"] == issued["id"]
    assert swarm("remove", id, *state).returncode == 0
    assert eventually(lambda: not first.is_alive()) and second.is_alive()
    assert swarm("revoke", issued["invite"], "--swarm", serving.access_manager.invites["operator"]).returncode == 0
    assert eventually(lambda: not second.is_alive()) and list(serving.status()) == [serving.peer.id]
    for arguments, message in [
        (["remove", "v-nobody", *state], "no such worker"),
        (["revoke", "invite-0123456789ab", *state], "neither an invite nor"),
        (["invite", "--expires", "soon", *state], "a time such as"),
        (["invite", "--swarm", serving.invite], "client role does not allow"),
    ]:
        result = swarm(*arguments)
        assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize("ending", ["expired", "revoked"])
def test_access_ends_in_the_middle_of_a_session(serving, ending):
    issued = issue(serving, "client", 3 if ending == "expired" else 0)
    standing = serving.invite
    serving.invite = issued.invite
    model = serving.model(timeout=20)
    serving.invite = standing
    with model.inference_session():
        model.generate(**prompts(), max_new_tokens=1)
        if ending == "revoked":
            connect(serving.access_manager.invites["operator"]).revoke(issued.invite)
        eventually(lambda: serving.sessions() == 0)
        with pytest.raises(SwarmError, match=ending) as failure:
            model(torch.tensor([[5]]))
        assert not isinstance(failure.value, MissingBlocks)


def test_identity_and_bans_survive_a_restart_in_private_files(tmp_path):
    with Serving(save_tiny_model(tmp_path / "model"), tmp_path, [], wait=False) as serving:
        join = serving.join
        client = serving.invite
        connect(serving.coordinator.access_manager.invites["operator"]).revoke(client)
        with pytest.raises(InputError, match="another swarm is running"):
            StateDir(tmp_path / "state", "")
        serving.crash_coordinator()
        serving.start_coordinator(serving.fleet)
        assert serving.join == join and serving.invite != client and connect(serving.invite)
        with pytest.raises(Refused, match="revoked"):
            connect(client)
    files = [tmp_path / "state", *(path for path in (tmp_path / "state").iterdir() if path.name != "lock")]
    assert len(files) == 8 and all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in files)


def test_addresses_in_invites(tmp_path):
    notes = []
    state = StateDir(tmp_path, "")
    for advertised, expected in [
        ("2001:db8::1", r"\[2001:db8::1\]:\d+"),
        ("a.example:7", "a.example:7"),
        ("a.example", r"a.example:\d+"),
    ]:
        access_manager = AccessManager(state, None, advertised, None, notes.append)
        assert re.fullmatch(expected, parse_invite(access_manager.invites["join"]).address)
        assert parse_invite((tmp_path / LOCAL_OPERATOR).read_text()).address.startswith("127.0.0.1:")
    assert sum("only on loopback" in note for note in notes) == 3
    for wrong in ("https://a.example", "a.example:70000"):
        with pytest.raises(InputError, match="HOST:PORT"):
            AccessManager(state, None, wrong, None, print)


def test_a_volunteer_leaves_when_another_swarm_takes_the_address(tmp_path):
    with Serving(save_tiny_model(tmp_path / "model"), tmp_path, [], wait=False) as serving:
        process, _ = serving.volunteer(errors=tmp_path / "errors")
        serving.crash_coordinator()
        (tmp_path / "state/identity.pem").unlink()
        serving.start_coordinator(serving.fleet)
        assert eventually(lambda: not process.is_alive()) and "a new invite" in (tmp_path / "errors").read_text()


def test_an_invite_survives_a_mail_and_urls_lose_their_secrets(serving):
    wrapped = "\r\n".join(serving.invite[n : n + 40] for n in range(0, len(serving.invite), 40))
    assert parse_invite(f" {wrapped}\n") == parse_invite(serving.invite)
    assert (
        without_secrets('"sftp://me:pw@host/a?.txt" https://h/x.csv?sig=abc&e=1 s3://b/k')
        == '"sftp://host/a?.txt" https://h/x.csv s3://b/k'
    )
