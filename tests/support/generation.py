"""The API's generation engine on a served model, with no HTTP in between."""

import queue
import threading

import torch

from swarm.client.client import Client
from swarm.client.generation.engine import GenerationEngine
from swarm.client.generation.requests import Finished, GenerationRequest, ModelEnds, TokenOutput
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.storage.checkpoint_as_model import open_model
from tests.support.byte_tokenizer import byte_tokenizer
from tests.support.training_swarm import DEADLINE

_submitting = threading.Lock()


class Reply:
    """One request's outputs, as they come."""

    def __init__(self, pause_at):
        self.until_pause = pause_at
        self.inbox = queue.SimpleQueue()
        self.outputs = []
        self.handle = None

    def tokens(self, completion=0):
        own = (each for each in self.outputs if isinstance(each, TokenOutput) and each.completion == completion)
        return [each.sampled.token for each in own if each.sampled]

    def until(self, tokens):
        while len(self.tokens()) < tokens:
            self._next()
        return self

    def wait(self):
        while not (self.outputs and isinstance(self.outputs[-1], Finished)):
            self._next()
        return self

    def _next(self):
        output = self.inbox.get(timeout=DEADLINE)
        if isinstance(output, Exception):
            raise output
        self.outputs.append(output)


class FrontEnd:
    def __init__(self, serving, head="auto", tokenizer=None, **client_options):
        self.client = Client(serving.invite, **client_options)
        files = open_model(serving.name, "main")
        returns_tuples = self.client.spec.served.blocks_return_tuples
        embed_head = EmbeddingAndHead(self.client.config, files, torch.device("cpu"), torch.float32, returns_tuples)
        self.engine = GenerationEngine(
            self.client, ModelEnds(tokenizer or byte_tokenizer(), embed_head), _deliver, head
        )
        self.stats = self.engine.stats

    def submit(self, prompt, max_tokens=30, pause_at=-1, **fields):
        """The request is paused within two rounds of its output number `pause_at`, however slow the caller is."""
        reply = Reply(pause_at)
        with _submitting:
            reply.handle = self.engine.submit(GenerationRequest(prompt, max_tokens, **fields), reply)
        return reply

    def routes(self):
        """The workers of each route that has sequences."""
        routes = list(self.engine._router.routes.values())
        return [[hop.worker for hop in route.hops] for route in routes if route.sequences]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()
        self.client.close()


def _deliver(outputs):
    for reply, output in outputs:
        reply.until_pause -= 1
        if not reply.until_pause:
            with _submitting:
                reply.handle.pause()
        reply.inbox.put(output)


def random_prompt(length, seed=0):
    return torch.randint(3, 90, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def greedy(local, prompt, count=30, **options):
    ids = torch.tensor([prompt])
    options |= {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    return local.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
