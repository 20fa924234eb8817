"""A span whose blocks stream through the device, each arriving while the one before it runs.

A streamed block's matrices are views of one of two slots, at fixed addresses. So the kernels, the families' own code
and autograd use it as any other block once `fetch` has brought its image there, with the same results to the bit.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swarm.errors import BadCall
from swarm.model.layers.frozen_linear import QuantizedExperts
from swarm.model.quantized.packed_weight import Packed
from swarm.model.serving.adapter import Adapter
from swarm.model.serving.offload.experts import ExpertCache, OffloadedExperts, expert_modules, stack_names
from swarm.model.serving.offload.images import HostImage, Image, ImageFile, ImageLayout, require_disk_space, tensors_met
from swarm.model.serving.offload.plan import BUFFERS, OffloadPlan
from swarm.model.serving.offload.slots import ImageLoader, Slot
from swarm.model.serving.span import Prepared, SpanModel

_SLOT_MARGIN = 1.05  # A block's image may be a little larger than the first one, or than the estimate.


class _Streamed(NamedTuple):
    image: Image
    slot: Slot


class OffloadedSpan(SpanModel):
    """Keeps as many blocks on the device as its plan allows, spread evenly so that the copies never pause."""

    is_offloaded = True

    def __init__(
        self,
        config: Any,
        device: torch.device,
        precision: str,
        quantize: str | None,
        integer_products: bool,
        plan: OffloadPlan,
    ) -> None:
        super().__init__(config, device, precision, quantize, integer_products)
        self._plan = plan
        self.loader = ImageLoader(device)
        self.expert_cache = ExpertCache(self.loader, plan.expert_memory)
        self._slots: list[Slot] = []
        self._largest = 0  # No block so far has had more bytes.
        self._staying: dict[int, int] = {}  # These blocks stay on the device, with so many bytes.
        self._streamed: dict[int, _Streamed] = {}
        self._experts: dict[int, dict[nn.Module, OffloadedExperts]] = {}
        self._lock = threading.Lock()  # It guards `_streamed`, which the thread that loads blocks changes.

    @property
    def streamed(self) -> list[int]:
        with self._lock:
            return sorted(self._streamed)

    # Loading and dropping blocks.

    def hold(self, index: int, tensors: Iterable[tuple[str, Tensor | Packed | Prepared]]) -> None:
        folder = self._plan.folder
        file = ImageFile(folder) if folder else None
        store: Callable[[Tensor], Image] = file.append if file else functools.partial(HostImage, device=self.device)
        self._check_disk(self._plan.experts_size)
        super().hold(index, self._without_experts(index, tensors, store))
        layout = ImageLayout(tensors_met(functools.partial(self._replace_matrices, index)))
        self._largest = max(self._largest, layout.size)
        share = self._staying_share()
        is_its_turn = math.floor((index + 1) * share) > math.floor(index * share)
        if is_its_turn and (share == 1 or self._has_room_for(layout.size)):
            self._staying[index] = layout.size
            return
        if not self._slots or layout.size > len(self._slots[0].buffer):  # Earlier blocks keep their smaller slots.
            size = int(_SLOT_MARGIN * max(layout.size, self._plan.block_size))
            self._slots = [Slot(self.loader, size) for _ in range(2)]
        slot = self._slots[sum(other < index for other in self.streamed) % 2]
        self._check_disk((1 - share) * layout.size)
        image = store(layout.pack())
        self._replace_matrices(index, functools.partial(layout.view, slot.buffer))
        with self._lock:
            self._streamed[index] = _Streamed(image, slot)

    def _staying_share(self) -> float:
        """Return the share of the blocks that can stay on the device, judging by the largest so far."""
        room = self._plan.block_memory / self._largest
        if room > self._plan.blocks and not self._slots:
            return 1.0
        return min(max(0.0, math.floor(room - BUFFERS) / self._plan.blocks), 0.999)

    def _has_room_for(self, size: int) -> bool:
        return sum(self._staying.values()) + size + BUFFERS * self._largest <= self._plan.block_memory

    def _check_disk(self, block_bytes: float) -> None:
        """Fail at the first block if all of them will not fit."""
        if self._plan.folder and block_bytes:
            blocks_to_come = self._plan.blocks - len(self._staying) - len(self.streamed)
            require_disk_space(self._plan.folder, max(1, blocks_to_come) * block_bytes)

    def _without_experts(
        self, index: int, tensors: Iterable[tuple[str, Any]], store: Callable[[Tensor], Image]
    ) -> Iterator[tuple[str, Any]]:
        """Offload the block's stacks of experts, and yield its other tensors."""
        modules = expert_modules(self.meta_model, index)
        stacks: dict[str, Any] = {}
        self._experts[index] = {}
        for full_name, tensor in tensors:
            prefix, _, name = full_name.rpartition(".")
            module = modules.get(prefix)
            if module is None or name not in stack_names(module):
                yield full_name, tensor
                continue
            stacks[full_name] = tensor
            module._parameters.pop(name, None)
            names = [f"{prefix}.{each}" for each in stack_names(module)]
            if all(each in stacks for each in names):
                experts = self._experts[index][module] = OffloadedExperts(module, self.expert_cache)
                experts.load([stacks.pop(each) for each in names], self.device, self.dtype, self.quantize, store)
                module.forward = experts

    def _replace_matrices(self, index: int, replace: Callable[[Tensor], Tensor]) -> None:
        """Put other tensors in the place of all of a block's, but for its vectors."""
        for module in self.meta_model.blocks[index].modules():
            if module in self._matrices:
                self._matrices[module] = self._matrices[module].with_tensors(replace)
            for value in vars(module).values():
                if isinstance(value, QuantizedExperts):
                    value.matrices = [matrix.with_tensors(replace) for matrix in value.matrices]
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.ndim > 1 and not parameter.is_meta:
                    setattr(module, name, nn.Parameter(replace(parameter.data), False))
        if fused := self.fused_blocks.get(index):
            for name in ("qkv", "out", "gate_up", "down"):
                setattr(fused, name, getattr(fused, name).with_tensors(replace))
            self.revision += 1

    def drop(self, index: int) -> None:
        super().drop(index)
        self._staying.pop(index, None)
        with self._lock:
            self._streamed.pop(index, None)
        for module, experts in self._experts.pop(index, {}).items():
            self.expert_cache.forget(experts.experts)
            del module.forward

    def check_adapter(self, adapter: Adapter, first: int, end: int) -> None:
        for block, name in adapter.deltas:
            prefix, _, stack = f"{self.meta_model.blocks_name}.{block}.{name}".rpartition(".")
            module = expert_modules(self.meta_model, block).get(prefix) if first <= block < end else None
            if module is not None and stack in stack_names(module):
                raise BadCall("a worker that offloads its experts cannot apply a LoRA to them")
        super().check_adapter(adapter, first, end)

    # Passes.

    def fetch(self, index: int, blocks: range) -> None:
        with self._lock:
            streamed = [(each, self._streamed[each]) for each in blocks if each in self._streamed]
        # After its last block, a pass is taken to be followed by another through the same blocks.
        turn = sum((each - index) * blocks.step < 0 for each, _ in streamed)
        coming = [each for _, each in (streamed[turn:] + streamed[:turn])[:2]]
        if len(coming) == 2 and coming[0].slot is coming[1].slot:
            coming.pop()
        for image, slot in coming:
            slot.load(image)
        if turn < len(streamed) and streamed[turn][0] == index:
            coming[0].slot.wait()

    def _run_block(self, index: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if index < call.first:
            return super()._run_block(index, original, *args, **kwargs)
        everything = range(len(self.meta_model.blocks))
        is_session = torch.is_inference_mode_enabled()  # A fine-tuning pass comes a few blocks at a time.
        blocks = range(call.first, call.end) if is_session else everything
        self.fetch(index, blocks)
        try:
            return super()._run_block(index, original, *args, **kwargs)
        finally:
            if self._hidden is not None and self._hidden.requires_grad:
                # Autograd finishes a block before it enters the one before, whose weights may have gone since.
                self._hidden.register_hook(lambda _: self.fetch(index, everything[::-1]))
            elif is_session and index == call.end - 1:
                self.fetch(call.end, blocks)
