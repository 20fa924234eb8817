import grpc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swarm.coordinator.service import Service
from swarm.errors import InputError
from swarm.wire import frames
from swarm.wire import swarm_pb2 as pb
from swarm.wire import swarm_pb2_grpc as rpc
from swarm.wire.channels import credentials, dial, listen
from swarm.wire.frames import BadFrame, from_frames, to_frames
from swarm.worker.device import find_device
from swarm.worker.worker import Worker

SHAPES = st.lists(st.integers(0, 5), max_size=3)


@given(
    st.lists(st.none() | st.tuples(SHAPES, st.sampled_from([torch.float32, torch.bfloat16, torch.float16])), max_size=4)
)
@settings(derandomize=True, deadline=None, database=None)
def test_parcels_survive_framing(kinds):
    parcels = [("to", pb.Sum(piece=n), kind and torch.randn(kind[0], dtype=kind[1])) for n, kind in enumerate(kinds)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "FRAME_BYTES", 7)
        wire = [pb.Frame.FromString(frame.SerializeToString()) for parcel in parcels for frame in to_frames(*parcel)]
    received = list(from_frames(wire))
    assert [parcel[:2] for parcel in received] == [parcel[:2] for parcel in parcels]
    torch.testing.assert_close([parcel[2] for parcel in received], [parcel[2] for parcel in parcels], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "data"),
    [("float32", [2], b"1234"), ("float32", [1], b"12345"), ("object", [1], b"1234"), ("float32", [1 << 40, 0], b"")],
)
def test_malformed_tensors_are_refused(dtype, shape, data):
    header = pb.Parcel(sum=pb.Sum(), tensor=pb.TensorType(dtype=dtype, shape=shape))
    with pytest.raises(BadFrame):
        list(from_frames([pb.Frame(header=header, data=data)]))


@pytest.fixture
def addresses():
    server, port = listen("127.0.0.1:0", lambda: "secret")
    rpc.add_CoordinatorServicer_to_server(Service(pb.RunSpec(run="ours"), lambda *_: None), server)
    worker = Worker("w", f"127.0.0.1:{port}", "secret", find_device(kind="cpu"), 1, 1)
    server.start()
    worker._server.start()
    yield {"Coordinator": f"127.0.0.1:{port}", "Worker": worker.peer.address}
    server.stop(0)
    worker._server.stop(0)


@pytest.mark.parametrize(
    ("metadata", "code"),
    [
        ((), grpc.StatusCode.UNAUTHENTICATED),
        (credentials("guess"), grpc.StatusCode.UNAUTHENTICATED),
        ((credentials("secret")[0], ("swarm-protocol", "0")), grpc.StatusCode.FAILED_PRECONDITION),
    ],
)
def test_every_rpc_needs_the_token_and_the_protocol(addresses, metadata, code):
    methods = [(service, method) for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods]
    assert len(methods) >= 5
    for service, method in methods:
        with dial(addresses[service.name]) as channel, pytest.raises(grpc.RpcError) as refusal:
            list(
                channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]), metadata=metadata, timeout=30)
            )
        assert refusal.value.code() == code


def test_the_right_token_is_let_in_and_a_taken_port_is_refused(addresses):
    with dial(addresses["Coordinator"]) as channel:
        assert rpc.CoordinatorStub(channel).Describe(pb.Empty(), metadata=credentials("secret")).run == "ours"
    with pytest.raises(InputError, match="the port is taken"):
        listen(addresses["Coordinator"], str)
