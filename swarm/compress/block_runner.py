"""One block as a pipeline stage, which is how any family runs a part of itself."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from swarm.compress.hessian import Hessian
from swarm.compress.matrices import MatrixId, matrix_names
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions
from swarm.model.weights import Pretrained

Batch = tuple[Tensor, Tensor | None]  # Token ids, and the previous block's output for them.
_PRODUCTS = functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__


def read_ends(weights: Pretrained, meta_model: MetaModel, block: int, for_scoring: bool) -> dict[str, Tensor]:
    """Return what a block needs beside its own tensors. The large ones, with a row for each token, stay narrow."""
    tensors = {}
    for part in meta_model.parts_of(block, block + 1):
        if part == block_part(block):
            continue
        for name, tensor in weights.tensors(meta_model.parts[part]):
            is_table = meta_model.has_token_rows(name) or isinstance(meta_model.module_of(name), nn.Embedding)
            if not is_table or for_scoring:
                tensors[name] = widened(tensor)
            elif block == 0:
                tensors[name] = tensor
            else:
                tensors[name] = tensor.to("meta")
    return tensors


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


class BlockRunner:
    """Runs a block in fp32, after the embedding if it is the first. Call `close` to free its tensors."""

    def __init__(self, meta_model: MetaModel, block: int, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._device = device
        self._names = matrix_names(meta_model, block)
        placed = {name: tensor if tensor.is_meta else tensor.to(device) for name, tensor in tensors.items()}
        for name in placed.keys() & meta_model.aliases.keys():
            placed[name] = nn.Parameter(placed[name], requires_grad=False)
        self._stage = PipelineStage(meta_model.config, block, block + 1, placed, device, StageOptions())
        for module in self._stage.model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda _table, _ids, rows: rows.float())

    def close(self) -> None:
        self._stage.release()

    def _inputs(self, batch: Batch) -> StageInputs:
        ids, hidden = batch
        return StageInputs(ids, ids, None if hidden is None else hidden.to(self._device), None)

    def forward(self, batch: Batch) -> Tensor:
        return self._stage.forward(self._inputs(batch)).float().cpu()

    def log_probs(self, batch: Batch) -> Tensor:
        """Run the last block and the head, and return the log-probability of each token but the first of a row."""
        return self._stage.score(self._inputs(batch))

    def hessians(self, batches: Iterable[Batch]) -> dict[MatrixId, Hessian]:
        """Return the Hessian of each matrix that any token reaches. Layers with the same input share one."""
        model = self._stage.model
        recorder = _Recorder()
        for name in self._names:
            weight = model.get_parameter(name)
            if weight.ndim == 3:
                recorder.experts |= {matrix.data_ptr(): MatrixId(name, index) for index, matrix in enumerate(weight)}
                model.config._experts_implementation = "eager"  # This one multiplies by an expert's matrix at a time.
            else:
                layer = model.get_submodule(name.removesuffix(".weight"))
                layer.register_forward_pre_hook(functools.partial(recorder.record_layer, MatrixId(name)))
        with recorder if recorder.experts else nullcontext():
            for batch in batches:
                self._stage.forward(self._inputs(batch))
        return recorder.take()


class _Recorder(TorchFunctionMode):
    """Adds matrices' inputs to their Hessians. An expert has no module to hook, so it is known by its address."""

    def __init__(self) -> None:
        super().__init__()
        self.experts: dict[int, MatrixId] = {}
        self._hessians: dict[MatrixId, Hessian] = {}
        self._latest: tuple[Tensor, Hessian] | None = None

    def take(self) -> dict[MatrixId, Hessian]:
        hessians = self._hessians
        self._hessians = {}
        self._latest = None
        return hessians

    def _record(self, matrix: MatrixId, x: Tensor) -> Hessian:
        if matrix not in self._hessians:
            self._hessians[matrix] = Hessian(x.shape[-1], x.device)
        self._hessians[matrix].add(x.reshape(-1, x.shape[-1]))
        return self._hessians[matrix]

    def record_layer(self, matrix: MatrixId, _layer: nn.Module, args: tuple) -> None:
        x = args[0]
        if self._latest and self._latest[0] is x:
            _, shared = self._latest
            if self._hessians.setdefault(matrix, shared) is shared:
                return
        self._latest = x, self._record(matrix, x)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and len(args) > 1 and args[1].data_ptr() in self.experts:
            self._record(self.experts[args[1].data_ptr()], args[0])
        elif function is torch.bmm and args[1].data_ptr() in self.experts:
            for rows, matrix in zip(args[0], args[1], strict=True):  # Llama 4 gives zeros to the experts not chosen.
                self._record(self.experts[matrix.data_ptr()], rows[rows.any(1)])
        return function(*args, **kwargs or {})
