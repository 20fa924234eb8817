"""The block of Llama and its closest relatives as eight calls on fused matrices.

The parity check holds it equal to the family's own block.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from swarm.model.common import rope_threshold
from swarm.model.kernels import cpu
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.ops import elementwise
from swarm.model.parallel.mesh import Axis
from swarm.model.serving.paged_attention import RaggedBatch

if TYPE_CHECKING:
    from swarm.model.serving.span import SpanModel

# Each of these groups of linear layers becomes one matrix.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
FUSED: list[tuple[str, ...]] = [QKV, OUT, GATE_UP, DOWN]
_FAMILIES = "llama", "mistral", "qwen2", "qwen3"
_ATTENTION_NORM = 0
_MLP_NORM = 1


def can_fuse(config: Any) -> bool:
    """LongRoPE needs the call's highest position, which only the family's own pass is given."""
    return config.model_type in _FAMILIES and config.hidden_act == "silu" and not rope_threshold(config)


class FusedLlamaBlock:
    """One block, for inference on a ragged batch. Each step runs a kernel where one applies, and otherwise PyTorch."""

    def __init__(
        self, index: int, block: Any, matrices: dict[tuple[str, ...], FrozenLinear], axis: Axis | None = None
    ) -> None:
        """With `axis`, the matrices are one rank's slices, and the attention's and the MLP's outputs are summed."""
        attention = block.self_attn
        config = attention.config
        self.index = index
        self.head_size = attention.head_dim
        self.scale = attention.scaling
        self._axis = axis
        query_width = matrices[OUT].inputs
        key_width = (matrices[QKV].outputs - query_width) // 2
        self.query_heads = query_width // self.head_size
        self.query_and_key_heads = (query_width + key_width) // self.head_size
        window_owner = config if config.model_type == "mistral" else attention
        self.window: int = getattr(window_owner, "sliding_window", None) or 0
        self.norms = (block.input_layernorm, block.post_attention_layernorm)
        self.qk_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self.qkv = matrices[QKV]
        self.out = matrices[OUT]
        self.gate_up = matrices[GATE_UP]
        self.down = matrices[DOWN]
        self._widths: dict[tuple[str, ...], list[int]] = {
            QKV: [query_width, key_width, key_width],
            OUT: [self.out.outputs],
            GATE_UP: [self.down.inputs] * 2,
            DOWN: [self.down.outputs],
        }
        is_aligned = self.qkv.inputs % 16 == 0 and self.down.inputs % 16 == 0
        self.has_kernels = cpu.serves(self.qkv.values.device, self.qkv.dtype) and is_aligned
        self._norm_arguments = [(norm.weight.data_ptr(), norm.variance_epsilon) for norm in self.norms]

    def buffers(self, hidden: Tensor) -> list[Tensor]:
        """Allocate the intermediate results of `__call__`, which all blocks of a span can share."""
        if not hidden.is_cpu:
            return [hidden[:0]] * 6  # Only the CPU kernels write into them.
        tokens, width = hidden.shape
        widths = (width, self.qkv.outputs, width, self.gate_up.outputs, self.down.inputs, width)
        return [hidden.new_empty(tokens, each) for each in widths]

    def __call__(self, hidden: Tensor, batch: RaggedBatch, cos: Tensor, sin: Tensor, buffers: list[Tensor]) -> Tensor:
        normed, qkv, residual, gate_up, activated, output = buffers
        normed = self._normalize(_ATTENTION_NORM, hidden, normed)
        qkv = self._project(self.qkv, QKV, normed, batch, None, qkv)
        self._apply_rope(qkv, cos, sin)
        attended = batch.attend(self.index, qkv, self.scale, self.window)
        residual = self._project(self.out, OUT, attended, batch, hidden, residual)
        normed = self._normalize(_MLP_NORM, residual, normed)
        gate_up = self._project(self.gate_up, GATE_UP, normed, batch, None, gate_up)
        activated = self._silu_and_multiply(gate_up, activated)
        return self._project(self.down, DOWN, activated, batch, residual, output)

    def _project(
        self,
        matrix: FrozenLinear,
        names: tuple[str, ...],
        x: Tensor,
        batch: RaggedBatch,
        residual: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        """Apply a fused matrix, and add the residual and each sequence's own LoRAs."""
        y = matrix.times(x, None if self._axis else residual, out)
        if batch.loras:
            batch.loras.add_to(y, x, self.index, names, self._widths[names])
        if self._axis and residual is not None:  # In 16 bits, the residual would coarsen every partial sum.
            self._axis.sum(y).add_(residual)
        return y

    def _normalize(self, which: int, x: Tensor, out: Tensor) -> Tensor:
        if not self.has_kernels:
            return elementwise.rms_norm(x, self.norms[which].weight, self.norms[which].variance_epsilon)
        cpu.kernels.normalize(*x.shape, x.data_ptr(), *self._norm_arguments[which], out.data_ptr())
        return out

    def _silu_and_multiply(self, gate_up: Tensor, out: Tensor) -> Tensor:
        if not self.has_kernels:
            return elementwise.silu_and_multiply(gate_up)
        cpu.kernels.gate(*out.shape, gate_up.data_ptr(), out.data_ptr())
        return out

    def _apply_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate the queries and keys in place, after normalizing them if the family does so."""
        norms = None
        if self.qk_norms:
            query_norm, key_norm = self.qk_norms
            norms = (query_norm.weight, key_norm.weight, query_norm.variance_epsilon)
        if self.has_kernels and not norms:
            rotated = self.query_and_key_heads
            cpu.kernels.rotate(*qkv.shape, rotated, self.head_size, qkv.data_ptr(), cos.data_ptr(), sin.data_ptr())
        else:
            elementwise.rotate(qkv, cos, sin, self.query_heads, norms)


def run_fused(span: "SpanModel", batch: RaggedBatch, cos: Tensor, sin: Tensor) -> Tensor:
    """Return the last block's output for every token of the batch."""
    hidden = batch.hidden
    blocks = batch.blocks
    buffers = span.fused_blocks[blocks.start].buffers(hidden)
    for index in blocks:
        span.fetch(index, blocks)
        hidden = span.fused_blocks[index](hidden, batch, cos, sin, buffers)
        span.on_progress()
    span.fetch(blocks.stop, blocks)
    return hidden
