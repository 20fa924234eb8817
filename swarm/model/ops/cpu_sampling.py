"""The sampler of the CPU kernels."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from swarm.model.kernels import cpu
from swarm.model.ops.sampling_batch import BIAS, ROW, SEEN, Samples, SamplingBatch


def _sorted_by_row(records: np.ndarray, dtype: np.dtype) -> bytes | None:
    return records[records["row"].argsort(kind="stable")].astype(dtype, copy=False).tobytes() if len(records) else None


def sample(logits: Tensor, batch: SamplingBatch) -> Samples:
    """Sample from contiguous fp32 logits, which may be overwritten."""
    count, vocabulary = logits.shape
    if len(batch.rows) != count:
        raise ValueError(f"{count} rows of logits came with settings for {len(batch.rows)}")
    alternatives = min(max(batch.rows["alternatives"].tolist(), default=-1), vocabulary)
    samples = Samples(np.empty(count, np.int32))
    if alternatives >= 0:
        top_ids = np.zeros((count, alternatives), np.int32)
        samples = Samples(samples.tokens, np.zeros(count, np.float32), top_ids, np.zeros(top_ids.shape, np.float32))
    # ctypes takes bytes by their address, which is quicker to get than an array's.
    sampling = cpu.KernelSampling(
        logits.data_ptr(),
        batch.rows.astype(ROW, copy=False).tobytes(),
        _sorted_by_row(batch.biases, BIAS),
        _sorted_by_row(batch.seen, SEEN),
        batch.masks.astype(np.int32, copy=False).tobytes(),
        *[None if array is None else array.ctypes.data for array in samples],
        *(count, vocabulary, len(batch.biases), len(batch.seen), batch.masks.shape[1], alternatives),
    )
    if cpu.kernels.sample(ctypes.addressof(sampling), len(batch.masks), torch.get_num_threads()) < 0:
        raise ValueError("the sampling settings name a token or a mask that does not exist, or are out of range")
    return samples
