"""A worker's serving engine in this process: kernels, pages, batches, prefixes and quantized weights."""

import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from swarm.client.generation.detokenizer import IncrementalDetokenizer
from swarm.model.kernels import cpu
from swarm.model.layers import batched_linear
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.meta_model import block_part
from swarm.model.ops.sampling import sample
from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.model.parity_check import check_serving_parity
from swarm.model.serving.adapter import LORA_A, LORA_B, Adapter, TensorSpec
from swarm.model.serving.page_pool import PagePool, PageTable
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.wire import serving_pb2 as sv
from swarm.wire.int8_codec import decode_int8, encode_int8
from swarm.wire.serving_codec import decode_adapter, encode_adapter, encode_positions
from swarm.worker.serving.batch_scheduler import BatchScheduler
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.profiler import ActivationBytes, SpanProfile
from swarm.worker.serving.sessions import SessionManager
from tests.support.sampling_cases import plain_rows
from tests.support.serving_swarm import assert_close
from tests.support.tiny_models import FAMILIES, tiny_config
from tests.support.training_swarm import eventually

CPU = torch.device("cpu")
WIDE = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}  # sizes that the kernels take


@pytest.fixture(params=["avx512", "avx2", "none"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(cpu, "kernels", cpu.load(request.param))
    if request.param != "none" and cpu.kernels is None:
        pytest.skip(f"the {request.param} kernels are not built, or this processor lacks them")


def held_span(family="llama", quantize=None, device=CPU, precision="fp32", **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    span = SpanModel(config, device, precision, quantize)
    state = AutoModelForCausalLM.from_config(config).state_dict()
    for index in range(4):
        span.hold(index, ((name, state[name]) for name in span.meta_model.parts[block_part(index)].shapes))
    return span


def alone(span, hidden, adapter=None):
    """The family's own blocks and attention, on one whole sequence."""
    call = ForwardArgs(0, 4, hidden, torch.arange(hidden.shape[1])[None], adapter=adapter)
    return span.run(call.to(span.device)).cpu()


class Client:
    def __init__(self, credential="a"):
        self.credential = credential
        self.refusals = []

    def answer(self, message):
        if isinstance(message, sv.Refusal):
            self.refusals.append(message)

    def refuse(self, refusal, id, number):
        self.answer(refusal)


class Engine:
    def __init__(self, span, memory=1 << 26):
        self.context = ServingContext(span, memory, 0.5)
        self.outputs = {}
        self.batches = []
        self.context.held = range(4)
        self.context.profile = SpanProfile.__new__(SpanProfile)
        vars(self.context.profile).update(token_seconds=1e-3, cache_bytes=1, _activations=ActivationBytes(1, 0))
        self.context.profile.state_bytes = 0
        self.context.profile.observe = lambda *_: None
        self.sessions = SessionManager(self.context)
        self.pool = self.context.runner.pool
        self.scheduler = BatchScheduler(self.context, self.sessions, self._deliver)
        self._run_batch = self.context.runner.run
        self.context.runner.run = self._record_batch

    def _deliver(self, request, output):
        self.outputs[request.session.id] = output

    def _record_batch(self, blocks, inputs):
        self.batches.append(inputs.counts.tolist())
        return self._run_batch(blocks, inputs)

    def open(self, client=None, tokens=1, adapter=None, rows=1, **more):
        request = sv.OpenSession(
            id=secrets.token_bytes(16), session=secrets.randbits(60), span={"end": 4}, rows=rows, tokens=tokens, **more
        )
        if adapter:
            request.adapter.CopyFrom(encode_adapter(adapter.entries, adapter.flat))
        self.sessions.open(client or Client(), request, [adapter.flat] if adapter else [])
        return request.id

    def send(self, id, hidden, start=0, **fields):
        positions = torch.arange(start, start + hidden.shape[1]).expand(len(hidden), -1)
        step = sv.SessionStep(number=self.sessions[id].last_step + 1, hops=[{"id": id}], start=start, **fields)
        step.positions_and_mask.CopyFrom(encode_positions(positions, None, 0))
        self.scheduler.add(step, [hidden.contiguous()], False)

    @torch.inference_mode()
    def run(self):
        """Returns how many tokens were computed."""
        self.batches.clear()
        while self.scheduler.has_work:
            self.scheduler.work()
        return sum(map(sum, self.batches))


def random_lora(seed):
    names = {"self_attn.k_proj": 32, "mlp.up_proj": 96, "self_attn.o_proj": 64}
    pairs = [((LORA_A, name, (2, 64)), (LORA_B, name, (size, 2))) for name, size in names.items()]
    entries = [TensorSpec(kind, block, name, shape) for block in (0, 3) for pair in pairs for kind, name, shape in pair]
    size = sum(np.prod(entry.shape) for entry in entries)
    return Adapter(entries, 0.3 * torch.randn(size, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16, "int8", "int4"], ids=str)
def test_every_kind_of_matrix_multiplies_as_its_dense_form(kernels, kind):
    torch.manual_seed(0)
    for outputs, inputs in ((4, 32), (37, 96), (64, 64), (9, 40)):
        weight = torch.randn(outputs, inputs)
        bias = torch.randn(outputs)
        is_quantized = isinstance(kind, str)
        weight = weight if is_quantized else weight.to(kind)
        matrix = FrozenLinear.of(weight, bias, CPU, torch.float32, kind if is_quantized else None)
        error = (matrix.dense() - weight).norm() / weight.float().norm()
        assert 0 < error < {"int8": 0.01, "int4": 0.11}[kind] if is_quantized else error == 0
        for rows in (1, 2, 5, 7, 13, 61, 300):
            x = torch.randn(rows, inputs, requires_grad=True)
            add = torch.randn(rows, outputs)
            expected = x.double() @ matrix.dense().double().T + bias
            assert_close(matrix.times(x.detach(), add), (expected + add).float(), 1e-6)
            assert_close(*(torch.autograd.grad(y, x, add.to(y))[0] for y in (matrix(x), expected)), 1e-6)


def test_threads_share_passes_through_a_head_and_get_their_own_rows(monkeypatch):
    heads = [torch.nn.Linear(64, 1 << 16, bias=False) for _ in range(2)]
    passes = []
    multiply = batched_linear._multiply
    if not cpu.serves(CPU, torch.float32):
        pytest.skip("needs the compiled kernels")
    monkeypatch.setattr(batched_linear, "_multiply", lambda weight, x: passes.append(len(x)) or multiply(weight, x))
    inputs = [torch.randn(1, 1 + n % 3, 64) for n in range(8)]
    for head in heads:
        batched_linear.use_fast_linear(head)

    def call(n):
        with torch.inference_mode() if n < 4 else torch.no_grad():
            return heads[n % 2](inputs[n]).mul_(2)

    with ThreadPoolExecutor(8) as pool, batched_linear._passes._turn:
        results = pool.map(call, range(8))
        eventually(lambda: len(batched_linear._passes._calls) == 8)
    for n, result in enumerate(results):
        torch.testing.assert_close(result, 2 * inputs[n] @ heads[n % 2].weight.T)
    assert sorted(passes) == [7, 8] and not batched_linear._passes._calls


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "olmo2"])
def test_sessions_with_different_adapters_share_batches_and_get_their_own_results(kernels, family):
    span = held_span(family, **WIDE, head_dim=16)
    rng = random.Random(0)
    engine = Engine(span)
    adapters = [None, random_lora(1), None, random_lora(2), random_lora(1)]
    sessions = {engine.open(adapter=adapter): (adapter, torch.randn(1, 70, 64), []) for adapter in adapters}
    for counts in ([1, 40, 7, 17, 33], *([rng.choice([1, 1, 5]) for _ in adapters] for _ in range(5))):
        for (id, (_, hidden, outputs)), count in zip(sessions.items(), counts, strict=True):
            engine.send(id, hidden[:, (start := sum(o.shape[1] for o in outputs)) : start + count], start)
        assert engine.run() == sum(counts) and len(engine.batches[0]) == 5  # in one batch, with no padding
        for id, (*_, outputs) in sessions.items():
            outputs.append(engine.outputs[id])
    for adapter, hidden, outputs in sessions.values():
        actual = torch.cat(outputs, 1)
        assert_close(actual, alone(span, hidden[:, : actual.shape[1]], adapter), 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_paged_and_can_be_quantized(family):
    assert check_serving_parity(tiny_config(family), "int4").is_paged


def test_a_family_whose_attention_is_its_own_is_not_paged():
    assert not check_serving_parity(tiny_config("bloom")).is_paged


def test_a_long_prompt_lets_the_tokens_of_others_pass():
    engine = Engine(span := held_span(**WIDE))
    long = engine.open()
    short = engine.open()
    hidden = torch.randn(1, 300, 64)
    engine.send(long, hidden)
    engine.send(short, hidden[:, 5:6])
    with torch.inference_mode():
        engine.scheduler.work()
    assert list(engine.outputs) == [short] and sorted(engine.batches[0]) == [1, 32]
    engine.run()
    assert_close(engine.outputs[long], alone(span, hidden), 1e-5)


def test_a_prefix_is_shared_only_with_the_same_credential_and_adapter():
    engine = Engine(span := held_span(**WIDE))
    prompt = torch.randn(1, 70, 64)

    def computed(hidden, credential="a", adapter=None):
        engine.send(id := engine.open(Client(credential), hidden.shape[1], adapter), hidden)
        count = engine.run()
        assert_close(engine.outputs[id], alone(span, hidden, adapter), 1e-5)
        engine.sessions.close(id)
        return count

    assert [computed(prompt), computed(prompt), computed(prompt[:, :32])] == [70, 6, 0]
    assert computed(torch.cat([prompt[:, :40], prompt[:, :30]], 1)) == 38
    assert [computed(prompt, "b"), *(computed(prompt, adapter=random_lora(seed)) for seed in (1, 2, 1))] == [
        70,
        70,
        70,
        6,
    ]
    assert (engine.pool.used, engine.pool.leaked) == (0, 0)


def test_beams_share_pages_until_they_write():
    engine = Engine(span := held_span(**WIDE))
    hidden = torch.randn(1, 40, 64)
    engine.send(id := engine.open(), hidden)
    engine.run()
    page = engine.pool.used / 3
    tokens = torch.randn(4, 1, 64)
    engine.send(id, tokens, 40, reorders=[{"number": 1, "rows": [0] * 4}])
    engine.run()
    assert engine.pool.used == page * (2 + 4)
    assert_close(engine.outputs[id], alone(span, torch.cat([hidden.expand(4, -1, -1), tokens], 1))[:, 40:], 1e-5)


def test_under_pressure_the_youngest_is_preempted_and_a_newcomer_waits():
    engine = Engine(held_span(**WIDE), memory=2 * 6 * 5 * 4096)  # six pages
    clients = Client(), Client()
    old, young = (engine.open(client, 48) for client in clients)
    with pytest.raises(Exception, match="taken by other sessions"):
        engine.open()
    for id in (old, young):
        engine.send(id, torch.randn(1, 48, 64))
    engine.run()
    engine.send(old, torch.randn(1, 1, 64), 48)
    assert engine.run() == 1 and [len(client.refusals) for client in clients] == [0, 1] and engine.sessions.count == 1
    engine.open(newcomer := Client(), 32)
    engine.sessions[old].started_at -= 100
    with pytest.raises(Exception, match="taken by other sessions"):  # the newcomer's pages would not be enough
        engine.open(tokens=48, age=50)
    assert not newcomer.refusals
    engine.open(tokens=96, age=1000)
    assert engine.sessions.count == 1 and newcomer.refusals


def test_a_replay_of_beams_computes_and_stores_what_they_share_once():
    engine = Engine(span := held_span(**WIDE), memory=2 * 13 * 5 * 4096)  # 13 pages, not 40
    hidden = torch.cat([torch.randn(1, 70, 64).expand(8, -1, -1), torch.randn(8, 3, 64)], 1)
    engine.send(id := engine.open(tokens=73, rows=8, common=70), hidden)
    assert engine.run() == 70 + 8 * 3
    assert_close(engine.outputs[id], alone(span, hidden), 1e-5)


def test_an_adapter_cannot_go_under_the_hash_of_another():
    honest = random_lora(1)
    other = random_lora(2)
    with pytest.raises(ValueError, match="hash"):
        decode_adapter(encode_adapter(honest.entries, honest.flat), other.flat, CPU)


def test_stray_bytes_are_decoded_without_harm_to_their_neighbours():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    detokenizer = IncrementalDetokenizer(SimpleNamespace(backend_tokenizer=tokenizer), list("語語".encode())[1:])
    assert "".join(map(detokenizer.add, [*"日".encode(), 0xFF, 256, *"本".encode()])) == "日\ufffd a本"


@given(
    st.lists(st.tuples(st.sampled_from(["add", "add", "fork", "cut", "end"]), st.integers(0, 99), st.integers(0, 40)))
)
@settings(derandomize=True, deadline=None, database=None)
def test_rows_keep_their_own_tokens_and_no_page_leaks(moves):
    pool = PagePool(24 * 128, 1, 1, 1, CPU, torch.float32)
    rows = [(PageTable(pool, 1, b""), [])]
    for move, which, size in moves:
        row, tokens = rows[which % len(rows)]
        new = [bytes([size % 2])] * size
        if move == "add" and pool.used + pool.slots_for(1, 4) <= pool.total:
            start = row.length + row.reuse_prefix(new)
            row.extend(new[start - len(tokens) :])
            tokens += new
            for index in range(start, row.length):
                pool.tensor[row.slots[0, index // 16], index % 16] = hash(tuple(tokens[: index + 1])) % 9973
            row.publish(start)
        elif move == "fork":
            rows.append((row.fork(), list(tokens)))
        elif move != "add":
            row.cut(min(row.length, size * (move == "cut")))
            del tokens[row.length :]
        for row, tokens in (pair for pair in rows if pair[1]):
            stored = pool.tensor[row.slots[0]].flatten()[::2][: row.length].tolist()
            assert stored == [hash(tuple(tokens[: n + 1])) % 9973 for n in range(len(tokens))]
    for row, _ in rows:
        row.cut(0)
    assert (pool.used, pool.leaked) == (0, 0)


def decode_three_rows(engine, span, steps=8):
    hidden = torch.randn(3, 40, 64, dtype=span.dtype)
    ids = [engine.open() for _ in hidden]
    lengths = [3, 20, 9]
    for id, own, length in zip(ids, hidden, lengths, strict=True):
        engine.send(id, own[None, :length])
    engine.run()
    for step in range(steps):
        for id, own, length in zip(ids, hidden, lengths, strict=True):
            engine.send(id, own[None, length + step][:, None], length + step)
        engine.run()
        for id, own, length in zip(ids, hidden, lengths, strict=True):
            expected = alone(span, own[None, : length + step + 1])[:, -1:]
            assert_close(engine.outputs[id].float(), expected.float(), 1e-5 if span.dtype == torch.float32 else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "quantize"), [("fp32", None), ("bf16", None), ("bf16", "int8"), ("fp16", "int4")]
)
def test_decoding_on_a_gpu_replays_graphs(precision, quantize):
    engine = Engine(span := held_span("mistral", quantize, torch.device("cuda"), precision, **WIDE))
    decode_three_rows(engine, span)
    assert engine.context.runner.graphs.is_usable and engine.context.runner.graphs.replays > 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_int8_is_a_quarter_of_the_size_and_close_forward_and_backward(family):
    spans = [held_span(family, kind, hidden_size=64) for kind in (None, "int8")]
    hidden = torch.randn(2, 9, 64)
    outputs = [alone(span, hidden.requires_grad_()) for span in spans]
    assert_close(*outputs, 0.05)
    assert_close(*(torch.autograd.grad(output.square().sum(), hidden)[0] for output in outputs), 0.1)
    assert not torch.equal(*outputs) and spans[1].block_bytes(0) < 0.28 * spans[0].block_bytes(0)


@pytest.mark.parametrize("width", [1, 40, 576])
def test_int8_encoding_spares_what_lies_beside_an_outlier(width):
    torch.manual_seed(0)
    hidden = torch.randn(3, 5, width)
    hidden[..., 0] = 20_000
    hidden[0, 0] = 0
    encoded = encode_int8(hidden)
    assert (decode_int8(encoded) - hidden).abs().max() < 0.02 and (width < 576 or encoded.nbytes < hidden.nbytes / 3.7)
    hidden[1, 1] = torch.nan
    assert decode_int8(encode_int8(hidden)).isfinite().all(2).sum() == 14


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.7}, {"top_k": 5, "top_p": 0.8}, {"min_p": 0.3}])
def test_samples_follow_the_distribution_that_transformers_would_draw_from(options):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    draws = 2000
    scores = logits / 0.8
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    rng = random.Random(0)
    expected = draws * scores.softmax(1)[0]
    rows = plain_rows(draws, temperature=0.8, seed=[rng.getrandbits(63) for _ in range(draws)], **options)
    counts = torch.tensor(sample(logits.repeat(draws, 1), SamplingBatch(rows)).tokens).bincount(minlength=12)
    assert torch.equal(counts > 0, expected > 0)
    assert ((counts - expected).square() / expected)[expected > 0].sum() < 31  # chi-squared, one in a thousand
