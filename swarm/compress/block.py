"""What happens to one block's weights: units are removed, then weights are pruned, and then the rest are quantized."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import torch
from torch import Tensor

from swarm.compress import gptq, scaling, sparsegpt, width
from swarm.compress.block_runner import Batch, BlockRunner, widened
from swarm.compress.hessian import PRUNING_DAMPING, ROUNDING_DAMPING, Hessian, damp_further
from swarm.compress.matrices import MatrixId, as_stack, matrix_names, stack_shape
from swarm.compress.options import CompressOptions, Sparsity
from swarm.compress.packing import Codes, Quantization, packed_tensors
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.weight_names import WeightNameMapper

UNREACHED = "had no calibration input but zeros, so they were rounded or pruned by their weights alone"
SINGULAR = (
    "saw fewer tokens than they have inputs, so their singular Hessians were damped more; more --samples would help"
)
_PROBE_TOKENS = 16


class BlockCompressor:
    def __init__(
        self,
        wide: MetaModel,
        narrow: MetaModel,
        block: int,
        tensors: dict[str, Tensor],
        ends: dict[str, Tensor],
        device: torch.device,
    ) -> None:
        """`wide` has the block as it is, and `narrow` as it will be. This takes the tensors out of `tensors`."""
        self._wide = wide
        self._narrow = narrow
        self._block = block
        self._ends = ends
        self._device = device
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        self._tensors = {name: widened(tensors.pop(name).to(device)).contiguous() for name in self._dtypes}
        self._hessians: dict[MatrixId, Tensor] = {}
        self._codes: dict[MatrixId, Codes] = {}
        self._quantization: Quantization | None = None
        self.fallbacks: Counter[str] = Counter()

    def compress(
        self, batches: Callable[[], Iterable[Batch]], options: CompressOptions, quantization: Quantization | None
    ) -> None:
        self._quantization = quantization
        damping = PRUNING_DAMPING if options.sparsity or options.width < 1 else ROUNDING_DAMPING
        with closing(self._runner(self._wide)) as runner:
            self._condition(runner.hessians(batches()), damping)
        for cut in width.find_cuts(self._wide, self._narrow, self._block):
            self._remove_units(cut)
        if sparsity := options.parsed_sparsity():
            self._prune(sparsity)
        if quantization:
            if damping < ROUNDING_DAMPING:
                for hessian in {id(hessian): hessian for hessian in self._hessians.values()}.values():
                    damp_further(hessian, ROUNDING_DAMPING - damping)
            self._scale(next(iter(batches())))
            self._quantize(quantization, keeps_zeros=bool(sparsity))
        self._hessians.clear()
        for name, tensor in self._tensors.items():  # The later blocks are calibrated on what is stored.
            if MatrixId(name) not in self._codes:
                tensor.copy_(tensor.to(self._dtypes[name]))

    def outputs(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        with closing(self._runner(self._narrow)) as runner:
            yield from map(runner.forward, batches)

    def stored_tensors(self) -> dict[str, Tensor]:
        mapper = WeightNameMapper(self._narrow)
        plain = {}
        packed: dict[str, Tensor] = {}
        for name, tensor in self._tensors.items():
            if self._quantization and name in self._quantization.names:
                experts = [self._codes[matrix] for matrix in self._matrices_of(name)]
                packed |= packed_tensors(mapper, name, experts, self._quantization.scheme)
            else:
                plain[name] = tensor.to("cpu", self._dtypes[name])
        return mapper.to_stored(plain) | packed

    def _runner(self, meta_model: MetaModel) -> BlockRunner:
        return BlockRunner(meta_model, self._block, self._tensors | self._ends, self._device)

    def _matrices_of(self, name: str) -> list[MatrixId]:
        return [MatrixId(name, expert) for expert in range(stack_shape(self._wide, name)[0])]

    def _weights(self, matrix: MatrixId) -> Tensor:
        """Return a view of [inputs, outputs]."""
        return as_stack(self._wide, matrix.name, self._tensors[matrix.name])[matrix.expert]

    def _condition(self, observed: dict[MatrixId, Hessian], damping: float) -> None:
        """Give every matrix a Hessian that can be inverted."""
        damped: dict[int, Tensor] = {}
        for name in matrix_names(self._wide, self._block):
            for matrix in self._matrices_of(name):
                inputs = len(self._weights(matrix))
                hessian = observed.get(matrix)
                if not self._weights(matrix).sum().isfinite() or (hessian and not hessian.is_finite):
                    raise InputError(f"the model's {name} or its inputs are not finite, so it cannot be compressed")
                if hessian is None or hessian.is_zero:
                    self.fallbacks[UNREACHED] += 1
                    self._hessians[matrix] = torch.eye(inputs, device=self._device)
                    continue
                if hessian.tokens < inputs:
                    self.fallbacks[SINGULAR] += 1
                if id(hessian) not in damped:
                    damped[id(hessian)] = hessian.damp(damping)
                self._hessians[matrix] = damped[id(hessian)]

    def _remove_units(self, cut: width.Cut) -> None:
        kept_by_expert = []
        for matrix in self._matrices_of(cut.last_matrix):
            weights = self._weights(matrix)
            hessian = self._hessians[matrix]
            kept, changed = width.remove_units(weights.contiguous(), hessian, cut.units, cut.kept_units)
            weights.copy_(changed)
            inputs = width.unit_positions(kept, len(weights) // cut.units)
            self._hessians[matrix] = hessian[inputs[:, None], inputs]
            kept_by_expert.append(kept)
        for name in cut.sections:
            self._tensors[name] = cut.apply(name, self._tensors[name], torch.stack(kept_by_expert))

    def _joined(self) -> Iterator[tuple[Tensor, Tensor, dict[MatrixId, slice]]]:
        """Yield the weights of the matrices that share a Hessian side by side, that Hessian, and each one's outputs."""
        groups: dict[int, list[MatrixId]] = {}
        for matrix, hessian in self._hessians.items():
            groups.setdefault(id(hessian), []).append(matrix)
        for matrices in groups.values():
            outputs = {}
            start = 0
            for matrix in matrices:
                outputs[matrix] = slice(start, start + self._weights(matrix).shape[1])
                start = outputs[matrix].stop
            weights = torch.cat([self._weights(matrix) for matrix in matrices], 1).contiguous()
            yield weights, self._hessians[matrices[0]], outputs

    def _prune(self, sparsity: Sparsity) -> None:
        for weights, hessian, outputs in self._joined():
            pruned = sparsegpt.prune(weights, hessian, sparsity)
            for matrix, own in outputs.items():
                self._weights(matrix).copy_(pruned[:, own])

    def _scale(self, batch: Batch) -> None:
        ids, hidden = batch
        probe = ids[:1, :_PROBE_TOKENS], None if hidden is None else hidden[:1, :_PROBE_TOKENS]
        with closing(self._runner(self._narrow)) as runner:
            pairs = scaling.find_pairs(self._narrow, self._block, self._tensors, lambda: runner.forward(probe))
        scaling.apply_scales(self._narrow, pairs, self._tensors, self._hessians, self._dtypes)

    def _quantize(self, quantization: Quantization, keeps_zeros: bool) -> None:
        for weights, hessian, outputs in self._joined():
            if not quantization.names.issuperset(matrix.name for matrix in outputs):
                continue
            quantized = gptq.quantize(weights, hessian, quantization.scheme, keeps_zeros)
            values = quantized.values()
            for matrix, own in outputs.items():
                self._weights(matrix).copy_(values[:, own])
                self._codes[matrix] = Codes.of(quantized, own)
