"""Sampling on a GPU, where one kernel applies the temperature, top-k, top-p, min-p and the noise to all rows."""

import numpy as np
import torch
from torch import Tensor

from swarm.model.ops import gpu_kernels, torch_sampling
from swarm.model.ops.sampling_batch import ROW, Samples, SamplingBatch
from swarm.model.ops.transfer import upload_arrays


def has_kernel(device: torch.device, vocabulary: int) -> bool:
    """The first call compiles and checks the kernel, which takes seconds."""
    return gpu_kernels.passes("sampling", device, torch.float32, vocabulary, lambda: _error(device, vocabulary))


def sample(logits: Tensor, batch: SamplingBatch) -> Samples:
    """Sample from contiguous fp32 logits, with the kernel if it may run."""
    if has_kernel(logits.device, logits.shape[1]):
        return torch_sampling.sample(logits, batch, _choose)
    return torch_sampling.sample(logits, batch)


def _choose(logits: Tensor, highest: Tensor, tokens: Tensor, rows: np.ndarray) -> None:
    settings = {name: rows[name] for name in ("seed", "temperature", "top_k", "top_p", "min_p")}
    gpu_kernels.load("sampling").choose(logits, highest, tokens, upload_arrays(settings, logits.device))


def _error(device: torch.device, vocabulary: int) -> float:
    """Return the share of some random rows for which the kernel and PyTorch choose different tokens."""
    rows = np.zeros(8, ROW)
    rows["seed"] = np.random.default_rng(0).integers(1 << 63, size=len(rows))
    rows["temperature"] = (1, 0.7, 2, 1, 1.5, 3, 0, 3)
    rows["top_k"] = (0, 0, 5, 0, 40, 0, 0, 9)
    rows["top_p"] = (1, 1, 1, 0.3, 0.5, 1, 1, 1)
    rows["min_p"] = (0, 0, 0, 0, 0, 0.5, 0, 0.8)
    for name in ("given", "alternatives", "mask"):
        rows[name] = -1
    logits = gpu_kernels.random_values((len(rows), vocabulary), torch.empty(0, device=device))
    actual = torch_sampling.sample(torch.clone(logits), SamplingBatch(rows), _choose)
    expected = torch_sampling.sample(logits, SamplingBatch(rows))
    return float(np.mean(actual.tokens != expected.tokens))
