"""PyTorch's own data and pipeline parallelism over gloo, doing the same work as a swarm step."""

import json
import multiprocessing
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleavedZeroBubble
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import network
from benchmarks.sharded_baselines import SHARDED, next_token_loss


class Peer:
    """Two processes, which take steps when asked and sleep otherwise."""

    def __init__(self, settings, boundary, link=None, schedule="1F1B"):
        """`boundary` is the second stage's first block, or None for DDP or one of `SHARDED`.

        With a `link`, rank 1 is at its far end.
        """
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self._pipes = []
        self._processes = []
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            place = f"{network.NEAR if link else '127.0.0.1'}:{port}", link.far if link and rank else None
            arguments = theirs, rank, place, settings, boundary, schedule
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()

    def seconds_per_step(self, steps):
        for pipe in self._pipes:
            pipe.send(steps)
        return max(pipe.recv() for pipe in self._pipes) / steps

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


class _Half(nn.Module):
    def __init__(self, model, rank, boundary):
        super().__init__()
        self.rank = rank
        self.decoder = model.model
        self.decoder.layers = self.decoder.layers[boundary:] if rank else self.decoder.layers[:boundary]
        if rank:
            self.head = model.lm_head
            self.decoder.embed_tokens = None
        else:
            self.decoder.norm = nn.Identity()

    def forward(self, x):
        if self.rank:
            return self.head(self.decoder(inputs_embeds=x, use_cache=False).last_hidden_state)
        return self.decoder(input_ids=x, use_cache=False).last_hidden_state


def _pipeline(model, rank, boundary, ids, size, schedule):
    tied = model.lm_head.weight if model.config.tie_word_embeddings else None
    half = _Half(model, rank, boundary)
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    if schedule == "zero-bubble":
        schedule = ScheduleInterleavedZeroBubble([stage], len(ids) // size, loss_fn=next_token_loss)
    else:
        schedule = Schedule1F1B(stage, len(ids) // size, loss_fn=next_token_loss)

    def gradients():
        schedule.step(target=ids, return_outputs=False) if rank else schedule.step(ids)
        if tied is not None:
            dist.all_reduce(tied.grad)
        squared = nn.utils.get_total_norm([p.grad for p in half.parameters() if not (rank and p is tied)]) ** 2
        dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, squared.sqrt())

    return half, gradients


def _data_parallel(model, rank, ids, size):
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    *early, last = ids.chunk(2)[rank].split(size)

    def backward(rows):
        (next_token_loss(wrapped(input_ids=rows, use_cache=False).logits, rows) / (len(early) + 1)).backward()

    def gradients():
        with wrapped.no_sync():
            for rows in early:
                backward(rows)
        backward(last)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return model, gradients


def _serve(pipe, rank, place, settings, boundary, schedule):
    address, namespace = place
    if namespace:
        network.enter(namespace)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)
    if settings["init"] == "random":
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(settings["model"]))
    else:
        model = AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32).train()
    lines = Path(settings["data"]["path"]).read_text().splitlines()[: settings["batch_size"]]
    ids = torch.tensor([json.loads(line)["input_ids"] for line in lines])
    size = settings["microbatch_size"]
    if boundary:
        module, gradients = _pipeline(model, rank, boundary, ids, size, schedule)
    else:
        module, gradients = SHARDED.get(schedule, _data_parallel)(model, rank, ids, size)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, weight_decay=0, fused=True)
    while steps := pipe.recv():
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            gradients()
            optimizer.step()
            optimizer.zero_grad()
        pipe.send(time.perf_counter() - start)
