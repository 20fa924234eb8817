"""What a worker's last hop asks of its GPU for a whole round, from the message that arrives to the answer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.storage.model_files import ModelFiles
from swarm.wire import rounds
from swarm.wire import serving_pb2 as sv
from swarm.wire.serving_codec import encode_adapter
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.lm_head import RemoteLMHead
from swarm.worker.serving.profiler import SpanProfile
from swarm.worker.serving.rounds import RoundRunner
from swarm.worker.serving.sessions import SessionManager
from tests.support import stand_in_cuda
from tests.support.kernel_cases import CUDA
from tests.support.runner_rounds import SIZES, random_lora, span_on
from tests.support.sampling_cases import plain_rows
from tests.support.stand_in_cuda.device import counting, properties, syncs
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]

REQUESTS = 64


class Stream:
    credential = "a"

    def __init__(self):
        self.answers = []

    def answer(self, message, tensor=None):
        self.answers.append(message)

    def refuse(self, refusal, *_):
        raise AssertionError(refusal.text)


class LastHop:
    def __init__(self, folder, adapters):
        span = span_on(CUDA, precision="bf16")
        self.context = context = ServingContext(span, 64 << 20, 0.5)
        context.held = range(1)
        context.profile = SpanProfile(span, None, context.held, 8, False)
        files = ModelFiles(save_tiny_model(folder, num_hidden_layers=1, **SIZES))
        head = RemoteLMHead(context, SimpleNamespace(post=lambda job: job()), sv.ServedModel(), lambda: files)
        eventually(head.is_ready)
        sessions = SessionManager(context)
        self.stream = Stream()
        self.runner = RoundRunner(context, sessions, head, None, False)
        route = sv.OpenRoute(id=bytes(16), span={"end": 1}, sessions=bytes(8), is_last=True, samples=True)
        self.runner.open(self.stream, route)
        for sequence in range(REQUESTS):
            request = sv.OpenSession(id=sequence.to_bytes(16), span={"end": 1}, rows=1, tokens=16, is_for_rounds=True)
            tensors = []
            if sequence < adapters:
                lora = random_lora(span, ["self_attn.q_proj"], 4, sequence)
                request.adapter.CopyFrom(encode_adapter(lora.entries, lora.flat))
                tensors = [lora.flat]
            sessions.open(self.stream, request, tensors)
        self.number = 0

    def run(self, counts, sampling):
        """Every round has new first tokens for all sequences, so each begins a page. Returns the sampled tokens."""
        self.number += 1
        entries = [
            rounds.Entry(sequence, 0, count, 0, count, count, count, count) for sequence, count in enumerate(counts)
        ]
        message = sv.Round(id=bytes(16), number=self.number, entries=rounds.encode_entries(entries))
        message.sampling.CopyFrom(rounds.encode_sampling(sampling))
        self.runner.add(message, [torch.randn(sum(counts), SIZES["hidden_size"]).bfloat16()])
        self.runner.work()
        return rounds.decode_samples(self.stream.answers[-1].samples).tokens


def check_budget(hop, counts, rows):
    for _ in range(3):
        hop.run(counts, SamplingBatch(rows))
    with counting() as counted:
        tokens = hop.run(counts, SamplingBatch(rows))
    print(f"{counted['launches']} launches outside the graph, and {syncs(counted)} sync(s)")
    assert hop.context.runner.graphs.replays == 1 and len(tokens) == sum(counts) and tokens.min() >= 0
    assert counted["launches"] < 100 and syncs(counted) <= 2
    assert bool(counted["launch:triton_choose"]) == stand_in_cuda.has_triton()


def test_64_sampled_requests_without_triton(tmp_path):
    rows = plain_rows(REQUESTS, temperature=1, seed=np.arange(REQUESTS))
    check_budget(LastHop(tmp_path, adapters=0), [1] * REQUESTS, rows)


@pytest.mark.triton
def test_64_sampled_requests_with_drafts_adapters_and_cutoffs(tmp_path, monkeypatch):
    monkeypatch.setattr(properties, "multi_processor_count", 2)
    monkeypatch.setattr("swarm.model.serving.cuda_graphs._GRAPH_TOKENS", (72,))  # Padding takes the interpreter long.
    counts = [4, 3] + [1] * (REQUESTS - 2)
    rows = plain_rows(sum(counts), temperature=1, seed=np.arange(sum(counts)), alternatives=2)
    rows["top_p"][:4] = 0.9
    rows["top_k"][2:6] = 20
    check_budget(LastHop(tmp_path, adapters=4), counts, rows)
