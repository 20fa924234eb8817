"""Which slice of each tensor a rank computes with. Linear layers are split as the family's own plan says."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.parallel.mesh import even_bounds
from swarm.settings.parallel import Parallel

# The styles of `transformers`' plans, and the dimension of the weight that each splits. Others leave a layer whole.
COLUMNS = "colwise"
ROWS = "rowwise"
GATHERED_COLUMNS = "colwise_gather_output"
SPLIT_ROWS = "rowwise_split_input"
_SPLIT_DIMENSIONS = {COLUMNS: 0, GATHERED_COLUMNS: 0, ROWS: 1, SPLIT_ROWS: 1}
_ALIGNMENT = 8  # Tensor cores want multiples of this.


class Split(NamedTuple):
    """The rank with index `i` along `degree` has entries `bounds[i]` to `bounds[i + 1]` of a dimension."""

    degree: str
    dimension: int
    bounds: tuple[int, ...]

    def range(self, index: int) -> slice:
        return slice(self.bounds[index], self.bounds[index + 1])

    def shape(self, whole: torch.Size, index: int) -> torch.Size:
        sizes = list(whole)
        sizes[self.dimension] = self.bounds[index + 1] - self.bounds[index]
        return torch.Size(sizes)

    def take(self, whole: Tensor, index: int) -> Tensor:
        return whole.narrow(self.dimension, self.bounds[index], self.bounds[index + 1] - self.bounds[index])


@dataclass(frozen=True)
class Region:
    """A block's attention or MLP. Each rank gives it the whole input, and their outputs add up to the whole."""

    name: str
    styles: dict[str, str]  # These are its split linear layers, by their names in the model.


class ParallelPlan:
    """The splits of a model under some degrees. It raises `InputError` if the model cannot be split so."""

    def __init__(
        self, meta_model: MetaModel, parallel: Parallel, splits_vocabulary: bool = True, alignment: int = _ALIGNMENT
    ) -> None:
        """An MLP is cut at multiples of `alignment`, if it is wide enough."""
        self._meta_model = meta_model
        self._alignment = alignment
        self.parallel = parallel
        self.splits: dict[str, Split] = {}  # A tensor that is not here is whole on every rank.
        self.regions: list[Region] = []
        self.experts: dict[str, Split] = {}  # These are the modules that hold stacked experts, by name.
        self.vocabulary: Split | None = None
        if parallel.tensor > 1:
            self._split_regions()
            if splits_vocabulary:
                self._split_vocabulary()
        if parallel.expert > 1:
            self._split_experts()

    def _refusal(self, degree: str, why: str) -> InputError:
        return InputError(f"parallel: {degree}={getattr(self.parallel, degree)} {why}")

    def _split_regions(self) -> None:
        meta_model = self._meta_model
        plan = getattr(meta_model.config, "base_model_tp_plan", None) or {}
        styles: dict[str, dict[str, str]] = {}
        for name, module in meta_model.blocks.named_modules(prefix=meta_model.blocks_name):
            pattern = re.sub(r"\.\d+\.", ".*.", name.removeprefix(meta_model.blocks_name.rpartition(".")[0] + "."))
            if type(module) is nn.Linear and plan.get(pattern) in _SPLIT_DIMENSIONS:
                styles.setdefault(name.rpartition(".")[0], {})[name] = plan[pattern]
        for parent, layers in styles.items():
            dimensions = {_SPLIT_DIMENSIONS[style] for style in layers.values()}
            if dimensions == {0, 1} and meta_model.model.get_submodule(parent) not in meta_model.blocks:
                self._split_region(Region(parent, layers))
        if not self.regions:
            family = meta_model.config.model_type
            raise self._refusal("tensor", f"needs a tensor-parallel plan, and transformers has none for {family}")

    def _split_region(self, region: Region) -> None:
        model = self._meta_model.model
        degree = self.parallel.tensor
        heads = self._head_groups(model.get_submodule(region.name))
        for name, style in region.styles.items():
            layer = model.get_submodule(name)
            dimension = _SPLIT_DIMENSIONS[style]
            size = layer.weight.shape[dimension]
            if style in (GATHERED_COLUMNS, SPLIT_ROWS):
                units = degree
            elif heads:
                units = heads
            else:
                units = size // math.gcd(size, self._alignment)
                units = units if units >= degree else size
            if heads and units < degree:
                raise self._refusal(
                    "tensor", f"is more than the model's {heads} key-value heads; use fsdp for the rest"
                )
            if size % units or units < degree:
                raise self._refusal("tensor", f"does not divide the {size} features of {name}")
            split = Split("tensor", dimension, even_bounds(units, degree, size // units))
            self.splits[f"{name}.weight"] = split
            if dimension == 0 and layer.bias is not None:
                self.splits[f"{name}.bias"] = split
        self.regions.append(region)

    def _head_groups(self, module: Any) -> int:
        """Return an attention module's key-value heads, each of which stays with its queries, or 0 for an MLP."""
        if "Attention" not in type(module).__name__:
            return 0
        if hasattr(module, "k_proj") and hasattr(module, "head_dim"):
            return int(module.k_proj.out_features // module.head_dim)
        config = self._meta_model.config
        return int(getattr(config, "num_key_value_heads", None) or config.num_attention_heads)

    def _split_vocabulary(self) -> None:
        meta_model = self._meta_model
        tokens = len(meta_model.model.get_output_embeddings().weight)
        aligned = even_bounds(tokens // _ALIGNMENT, self.parallel.tensor, _ALIGNMENT)
        if 0 in aligned[1:]:
            raise self._refusal("tensor", f"is too much for a vocabulary of {tokens}")
        self.vocabulary = Split("tensor", 0, (*aligned[:-1], tokens))
        for name in filter(meta_model.has_token_rows, meta_model.aliases):
            if len(meta_model.model.get_parameter(name)) != tokens:
                raise self._refusal("tensor", "needs an embedding and a head with the same number of tokens")
            self.splits[name] = self.vocabulary

    def _split_experts(self) -> None:
        meta_model = self._meta_model
        for name in filter(meta_model.is_stack, meta_model.aliases):
            count = len(meta_model.model.get_parameter(name))
            if count < self.parallel.expert:
                raise self._refusal("expert", f"is more than the model's {count} experts")
            self.experts[name.rpartition(".")[0]] = Split("expert", 0, even_bounds(count, self.parallel.expert))
        if not self.experts:
            raise self._refusal("expert", f"needs stacked experts, and this {meta_model.config.model_type} has none")
        for name, split in self.experts.items():
            for parameter, _ in meta_model.model.get_submodule(name).named_parameters(name, recurse=False):
                self.splits[parameter] = split
