"""A mixture's experts, offloaded one by one. Those in most use stay on the device, as in PowerInfer.

A pass touches only the experts that its tokens chose. One that is not on the device is copied there for the moment,
or runs on a GPU's host if it has so few tokens that this is quicker.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swarm.model.common import synchronize, upload
from swarm.model.layers.frozen_linear import FrozenLinear, PackedLinear
from swarm.model.meta_model import MetaModel
from swarm.model.quantized.packed_weight import PackedStack
from swarm.model.serving.offload.images import HostImage, Image, ImageLayout, tensors_met, view_at
from swarm.model.serving.offload.slots import ImageLoader, Slot

_DECAY = 0.99  # An expert's count of tokens fades by this factor at each pass through its block.
_LEAD = 2.0  # An expert replaces another only when its count is this many times as high, and one more.
_HOST_ROWS = (1, 2, 4, 8, 16)  # The host is timed on these numbers of tokens.


def expert_modules(meta_model: MetaModel, index: int) -> dict[str, nn.Module]:
    """Return a block's modules that take the experts interface of `transformers`, by their names in the model."""
    modules = meta_model.blocks[index].named_modules(prefix=f"{meta_model.blocks_name}.{index}")
    return {name: each for name, each in modules if hasattr(each, "_apply_gate") and hasattr(each, "is_transposed")}


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


class Expert:
    """One expert's image, and how much it is used."""

    def __init__(self, matrices: Sequence[FrozenLinear], store: Callable[[Tensor], Image], scratch: Tensor) -> None:
        """`scratch` is a buffer on the device that is large enough for the image."""
        layout = layout_of(matrices)
        self.image = store(layout.pack())
        self.tokens = 0.0
        self._scratch = scratch
        self._matrices = [matrix.with_tensors(lambda tensor: layout.view(scratch, tensor)) for matrix in matrices]

    def matrices_in(self, buffer: Tensor) -> list[FrozenLinear]:
        """Return its matrices in a buffer that has its image."""

        def move(tensor: Tensor) -> Tensor:
            return view_at(buffer, tensor.data_ptr() - self._scratch.data_ptr(), tensor) if tensor.numel() else tensor

        return [matrix.with_tensors(move) for matrix in self._matrices]


def layout_of(matrices: Sequence[FrozenLinear]) -> ImageLayout:
    return ImageLayout(tensor for matrix in matrices for tensor in tensors_met(matrix.with_tensors))


class ExpertCache:
    """Decides where each expert of a span runs. The loader's thread calls only `scratch_for` and `forget`."""

    def __init__(self, loader: ImageLoader, memory: float) -> None:
        self._loader = loader
        self._memory = memory
        self._staying: dict[Expert, tuple[Slot, list[FrozenLinear]]] = {}
        self._passing: list[Slot] = []  # The others take turns in these two.
        self._forgotten: list[Expert] = []
        self.host_rows: int | None = None  # The host runs an expert for up to this many tokens.

    @property
    def staying(self) -> list[Expert]:
        return list(self._staying)

    def scratch_for(self, size: int) -> Tensor:
        """Make sure that an image of this size can pass through the device, and return a buffer that would hold it."""
        if not self._passing or len(self._passing[0].buffer) < size:
            self._passing = [Slot(self._loader, size + size // 16) for _ in range(2)]
        return self._passing[0].buffer

    def forget(self, experts: Sequence[Expert]) -> None:
        self._forgotten.extend(experts)

    def in_turn(self, experts: Sequence[Expert], counts: Sequence[int]) -> Iterator[int]:
        """Count a pass's tokens, and yield the number of each expert that has any. The next ones arrive meanwhile."""
        while self._forgotten:
            self._evict(self._forgotten.pop())
        for expert, count in zip(experts, counts, strict=True):
            expert.tokens = _DECAY * expert.tokens + count
        used = [number for number, count in enumerate(counts) if count]
        were_staying = [number for number in used if experts[number] in self._staying]
        self._promote([experts[number] for number in used if experts[number] not in self._staying])
        # Those that need no copy go first, while the others' copies begin.
        ready = [number for number in were_staying if experts[number] in self._staying]
        ready += [number for number in used if self._runs_on_host(experts[number], counts[number])]
        ready += [number for number in used if experts[number] in self._staying and number not in were_staying]
        passing = sorted(set(used).difference(ready))
        self._fetch([experts[number] for number in passing[:2]])
        yield from ready
        for turn, number in enumerate(passing):
            self._fetch([experts[each] for each in passing[turn : turn + 2]])
            yield number

    def _fetch(self, experts: Sequence[Expert]) -> list[Slot]:
        """Have one or two experts in the passing slots, or on their way, and return the slot of each."""
        slots = self._passing
        images = [expert.image for expert in experts]
        found = []
        for image in images:
            having = [slot for slot in slots if slot.image is image]
            found.append((having or [slot for slot in slots if slot.image not in images])[0])
            found[-1].load(image)
        return found

    def _promote(self, candidates: list[Expert]) -> None:
        """Let the most used of these stay, in free memory or in the place of experts that are used clearly less."""
        if not candidates:
            return
        free = self._memory - sum(expert.image.size for expert in self._staying)
        for expert in sorted(candidates, key=lambda each: -each.tokens):
            while free < expert.image.size:
                coldest = min(self._staying, key=lambda each: each.tokens, default=None)
                if coldest is None or expert.tokens <= _LEAD * coldest.tokens + 1:
                    return
                self._evict(coldest)
                free += coldest.image.size
            slot = Slot(self._loader, expert.image.size)
            slot.load(expert.image)
            self._staying[expert] = slot, expert.matrices_in(slot.buffer)
            free -= expert.image.size

    def _evict(self, expert: Expert) -> None:
        if expert in self._staying:
            slot, _ = self._staying.pop(expert)
            slot.wait()  # Its memory must not be used again while a copy to it is under way.

    def _runs_on_host(self, expert: Expert, rows: int) -> bool:
        if expert in self._staying or not isinstance(expert.image, HostImage):
            return False
        if self.host_rows is None:
            self.host_rows = self._time_host(expert, expert.image)
        return rows <= self.host_rows

    def _time_host(self, expert: Expert, image: HostImage) -> int:
        """Return the most tokens for which the host's products take less time than copying the expert does."""
        matrices = expert.matrices_in(image.values)

        def copy() -> None:
            self._passing[0].image = None
            self._passing[0].load(image)
            self._passing[0].wait()

        def multiply(rows: int) -> None:
            for matrix in matrices:
                matrix.times(torch.zeros(rows, matrix.inputs, dtype=matrix.dtype))

        def seconds(work: Callable[..., None], *arguments: int) -> float:
            times = []
            for _ in range(2):
                synchronize(self._loader.device)
                start = time.perf_counter()
                work(*arguments)
                synchronize(self._loader.device)
                times.append(time.perf_counter() - start)
            return min(times)

        copying = seconds(copy)
        quicker = 0
        for rows in _HOST_ROWS:
            if seconds(multiply, rows) > copying:
                break
            quicker = rows
        return quicker

    def matrices(self, expert: Expert, rows: int | None = None) -> list[FrozenLinear]:
        """Return an expert's matrices, which last until another's are asked for. With `rows`, the host's may do."""
        if expert in self._staying:
            slot, matrices = self._staying[expert]
            slot.load(expert.image)  # An earlier read may have failed.
        elif rows is not None and self._runs_on_host(expert, rows):
            assert isinstance(expert.image, HostImage)
            return expert.matrices_in(expert.image.values)
        else:
            (slot,) = self._fetch([expert])
            matrices = expert.matrices_in(slot.buffer)
        slot.wait()
        return matrices


class _ExpertMatrix(FrozenLinear):
    """Stands for one of an expert's matrices wherever that is, so that a backward pass can fetch it again."""

    def __init__(self, cache: ExpertCache, expert: Expert, which: int, like: FrozenLinear, is_flipped: bool) -> None:
        """A matrix that `is_flipped` was quantized as [inputs, outputs]."""
        self._cache = cache
        self._expert = expert
        self._which = which
        self._is_flipped = is_flipped
        self.dtype = like.dtype
        self.inputs = like.outputs if is_flipped else like.inputs
        self.outputs = like.inputs if is_flipped else like.outputs

    def dense(self) -> Tensor:
        dense = self._cache.matrices(self._expert)[self._which].dense()
        return dense.T if self._is_flipped else dense

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        matrix = self._cache.matrices(self._expert, len(x))[self._which]
        own = x.to(matrix.values.device)
        return upload(own @ matrix.dense() if self._is_flipped else matrix.times(own), x.device)


class OffloadedExperts:
    """Takes the place of a module's stacks of experts, and of its `forward`."""

    def __init__(self, module: Any, cache: ExpertCache) -> None:
        self._module = module
        self._cache = cache
        self.experts: list[Expert] = []
        self._matrices: list[list[_ExpertMatrix]] = []

    def load(
        self,
        stacks: Sequence[Tensor | PackedStack],
        device: torch.device,
        dtype: torch.dtype,
        quantize: str | None,
        store: Callable[[Tensor], Image],
    ) -> None:
        """Prepare and store each expert in turn. It is quantized as `QuantizedExperts` would, for the same results."""
        is_transposed = self._module.is_transposed
        for number in range(stacks[0].shape[0]):
            matrices: list[FrozenLinear] = []
            flips = []
            for stack in stacks:
                if isinstance(stack, PackedStack):
                    matrices.append(PackedLinear(stack.experts[number], None, device, dtype))
                    flips.append(stack.is_transposed != is_transposed)
                else:
                    weight = stack[number].T if is_transposed and not quantize else stack[number]
                    matrices.append(FrozenLinear.of(weight, None, device, dtype, quantize))
                    flips.append(is_transposed and bool(quantize))
            expert = Expert(matrices, store, self._cache.scratch_for(layout_of(matrices).size))
            self.experts.append(expert)
            self._matrices.append(
                [_ExpertMatrix(self._cache, expert, which, each, flips[which]) for which, each in enumerate(matrices)]
            )

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The result does not depend on the order in which the experts run."""
        module = self._module
        chosen = top_k_index.flatten().cpu()
        counts = torch.bincount(chosen, minlength=len(self.experts)).tolist()
        order = upload(chosen.argsort(stable=True), hidden_states.device)  # It sorts pairs of token and expert.
        inputs = hidden_states[order // top_k_index.shape[1]].split(counts)
        outputs = {number: self._run(number, inputs[number]) for number in self._cache.in_turn(self.experts, counts)}
        by_expert = torch.cat([outputs[number] for number in sorted(outputs)])
        y = torch.empty_like(by_expert).index_copy(0, order, by_expert)
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, top_k_index.flatten())
        return (y.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _run(self, number: int, x: Tensor) -> Tensor:
        module = self._module
        up_name, down_name = stack_names(module)
        up, down = self._matrices[number]
        y = self._add_bias(up(x), up_name, number)
        y = module.act_fn(y) if up_name == "up_proj" else module._apply_gate(y)
        return self._add_bias(down(y), down_name, number)

    def _add_bias(self, y: Tensor, name: str, number: int) -> Tensor:
        biases = getattr(self._module, f"{name}_bias", None)
        return y if biases is None else y + biases[number]
