"""What it costs the SDK, at each token, to make sure that a model has no edit that the workers cannot follow."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import peft
import torch

from benchmarks.common import report
from swarm.client.hf.block_router import BlockRouter
from swarm.client.hf.remote_decoder import RemoteDecoder
from tests.support.serving_swarm import Serving, prompts
from tests.support.tiny_models import save_tiny_model

BLOCKS = 30
TOKENS = 50
spent = Counter()


def count_time_in(owner, name):
    method = getattr(owner, name)

    def timed(*args):
        start = time.thread_time()
        result = method(*args)
        spent["checks"] += time.thread_time() - start
        return result

    setattr(owner, name, timed)


def measure(model, label):
    """The checks do not depend on a model's width, so a narrow one will do."""
    model.generate(**prompts(1), max_new_tokens=2)
    spent.clear()
    for _ in range(4):
        model.generate(**prompts(1), max_new_tokens=TOKENS, min_new_tokens=TOKENS)
    report(f"checks of {BLOCKS} blocks{label}, CPU time a token", f"{1000 * spent['checks'] / (4 * TOKENS):.2f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    count_time_in(RemoteDecoder, "_check")
    count_time_in(BlockRouter, "_segment_from")
    with tempfile.TemporaryDirectory() as folder:
        name = save_tiny_model(Path(folder, "model"), num_hidden_layers=BLOCKS)
        with Serving(name, folder, workers=(BLOCKS,)) as serving:
            model = serving.model()
            measure(model, "")
            model.add_adapter(peft.LoraConfig(target_modules="all-linear"))
            measure(model, " with a LoRA on every linear layer")
