"""Batched sampling: penalties, biases, masks, temperature, top-k, top-p, min-p and log-probabilities.

A sampled token is a function of the logits and a seed. So it is the same on any device, in any batch, after a failure,
and with or without speculative decoding.
"""

from torch import Tensor

from swarm.model.kernels import cpu
from swarm.model.ops import cpu_sampling, gpu_sampling, torch_sampling
from swarm.model.ops.sampling_batch import Samples, SamplingBatch


def sample(logits: Tensor, batch: SamplingBatch) -> Samples:
    """Sample a token from each row of [rows, vocabulary]. It may overwrite the logits, and waits once for a GPU."""
    logits = logits.float().contiguous()
    if cpu.serves(logits.device, logits.dtype):
        return cpu_sampling.sample(logits, batch)
    if logits.is_cuda:
        return gpu_sampling.sample(logits, batch)
    return torch_sampling.sample(logits, batch)
