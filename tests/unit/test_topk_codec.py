"""The codecs of sparse updates and of 4-bit activations, and the settings that turn them on."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swarm.errors import InputError
from swarm.settings import parse_settings
from swarm.wire import swarm_pb2 as pb
from swarm.wire.capabilities import MissingCapability, settings_for
from swarm.wire.frames import from_frames, to_frames
from swarm.wire.int8_codec import decode_int8, encode_int8
from swarm.wire.sizes import TopKLayout, hidden_state_bytes
from swarm.wire.topk_codec import BadEncoding, decode_topk, encode_topk

MINIMAL = {"model": "m", "data": {"path": "d"}, "steps": 1, "output": "o"}
SPARSE = ["local_steps.every=10", "compression.gradients=topk"]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@given(st.integers(1, 10_000), st.floats(0.001, 1), st.integers(1, 4))
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
def test_each_chunk_keeps_its_largest_values_with_their_signs(length, density, bits):
    values = normal(length)
    layout = TopKLayout.of(length, density, bits)
    data = encode_topk(values, density, bits)
    positions, decoded = decode_topk(data, length, density, bits)
    largest = []
    for number, chunk in enumerate(values.split(layout.width)):
        largest += (chunk.abs().argsort(descending=True)[: layout.kept] + number * layout.width).tolist()
    assert len(data) == layout.nbytes and positions.tolist() == sorted(largest)
    assert torch.equal(decoded.sign(), values[positions].sign())
    assert (decoded - values[positions]).norm() < values[positions].norm()  # Error feedback needs this to converge.


@pytest.mark.parametrize(("bits", "best"), [(1, 0.3634), (2, 0.1175), (3, 0.03454), (4, 0.009497)])
def test_the_values_are_rounded_about_as_well_as_any_quantizer_could(bits, best):
    """`best` is the mean squared error of the Lloyd-Max quantizer for a normal distribution."""
    values = normal(1 << 15)
    error = decode_topk(encode_topk(values, 1, bits), len(values), 1, bits).values - values
    assert 0.95 * best < error.square().mean() < 1.15 * best


@pytest.mark.parametrize("density", [1 / 128, 1 / 32, 1 / 8, 1 / 2])
def test_positions_take_little_more_than_their_entropy(density):
    layout = TopKLayout.of(4096, density, 2)
    assert layout.chunk_bits - 2 * layout.kept < 1.2 * math.log2(math.comb(4096, layout.kept))


def test_nothing_and_zeros_are_encoded():
    assert len(decode_topk(encode_topk(torch.zeros(0), 0.1, 2), 0, 0.1, 2).values) == 0
    assert not decode_topk(encode_topk(torch.zeros(512), 0.1, 2), 512, 0.1, 2).values.any()


@pytest.mark.parametrize("density", [0.03, 0.5, 1])
def test_damaged_bytes_are_refused_or_decode_to_finite_values_in_range(density):
    rng = random.Random(0)
    data = encode_topk(normal(5001), density, 2)
    problems = set()
    damaged = [b"", data[:-1], data + b"\0", b"\xff" * len(data), encode_topk(normal(5001) / 0, density, 2)]
    for _ in range(200):
        place = rng.randrange(len(data))
        damaged.append(data[:place] + rng.randbytes(1) + data[place + 1 :])
    for each in damaged:
        try:
            positions, values = decode_topk(each, 5001, density, 2)
        except BadEncoding as problem:
            problems.add(str(problem))
        else:
            assert values.isfinite().all() and positions.diff().min() > 0 and 0 <= positions[0] <= positions[-1] < 5001
    assert len(problems) == {0.03: 4, 0.5: 3, 1: 2}[density]


@pytest.mark.parametrize("width", [7, 64, 201, 576])
def test_4_bit_activations_spare_what_lies_beside_an_outlier(width):
    hidden = normal(3, 5, width)
    hidden[..., 3] *= 500
    encoded = encode_int8(hidden, is_int4=True)
    ((_, received),) = from_frames(to_frames(pb.Backward(), encoded))
    assert torch.equal(received, decode_int8(encoded)) and 0.03 < (received - hidden).std() < 0.11
    assert encoded.nbytes == hidden_state_bytes(15, width, "int4") and (
        width < 576 or encoded.nbytes < hidden.nbytes / 6.9
    )
    hidden[1, 2, :6] = torch.nan
    assert decode_int8(encode_int8(hidden, is_int4=True)).isfinite().all(2).sum() == 14


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["compression.gradients=topk"], "needs local steps"),
        (["compression.density=0.1"], "are for gradients: topk"),
        (["local_steps.every=4", "local_steps.fragments=2"], "is for compression.gradients: topk"),
        ([*SPARSE, "local_steps.fragments=11"], "cannot be above every"),
        ([*SPARSE, "compression.bits=5"], "compression.bits"),
        ([*SPARSE, "compression.density=0"], "compression.density"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        parse_settings(dict(MINIMAL), overrides)


@pytest.mark.parametrize(
    ("overrides", "name"), [(SPARSE, "sparse-local-steps"), (["compression.activations=int4"], "int4-activations")]
)
def test_an_older_peer_is_refused_by_name(overrides, name):
    with pytest.raises(MissingCapability, match=name):
        settings_for([], parse_settings(dict(MINIMAL), overrides))
