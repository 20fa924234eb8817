"""A pipeline stage that holds one rank's slices of the weights, and runs one rank's share of the tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from swarm.errors import InputError
from swarm.model.common import DTYPES
from swarm.model.layers.grad_accum_linear import PlainProducts, Products, is_transposed
from swarm.model.layers.rounded_weight import is_experts
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.parallel.collectives import all_gather
from swarm.model.parallel.mesh import Mesh
from swarm.model.parallel.plan import ParallelPlan
from swarm.model.training.head import HeadPass
from swarm.model.training.lora import A, B, trained_parts
from swarm.model.training.parallel.context_parallel import parallelize_context
from swarm.model.training.parallel.expert_parallel import parallelize_experts
from swarm.model.training.parallel.head import ShardedVocabulary
from swarm.model.training.parallel.shards import shard_of
from swarm.model.training.parallel.tensor_parallel import (
    drop_repeated_biases,
    parallelize_embedding,
    parallelize_region,
)
from swarm.model.training.parallel.zero import Sharded, ShardedWeights
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions


def _to_gather(
    meta_model: MetaModel, plan: ParallelPlan, rank: int, stored: Mapping[str, Tensor], options: StageOptions
) -> dict[str, Sharded]:
    """Describe the stored tensors that are only shards of what the rank computes with."""
    blocks = {block_part(index): index for index in range(len(meta_model.blocks))}
    head = meta_model.model.get_output_embeddings()
    gathered = {}
    for part in (*meta_model.parts.values(), *trained_parts(meta_model, options.lora).values()):
        for name in filter(stored.__contains__, part.shapes):
            shard = shard_of(plan, name, part.shapes[name], rank)
            if not shard.is_gathered:
                continue
            is_own = name in meta_model.aliases
            is_multiplied = is_own and len(part.shapes[name]) > 1 and meta_model.module_of(name) is head
            is_multiplied |= is_own and (meta_model.is_matrix(name) or is_experts(meta_model.module_of(name)))
            dtype = DTYPES[options.precision] if is_multiplied else stored[name].dtype
            # Those of all blocks travel together, or under tensor each block would need a collective for its norms.
            is_small = len(part.shapes[name]) < 2 or name.endswith((A, B))
            gathered[name] = Sharded(stored[name], shard, dtype, None if is_small else blocks.get(part.name))
    return gathered


class LocalStage(PipelineStage):
    """Its inputs have the rank's rows at full length, and `hidden` has only the rank's positions of them."""

    def __init__(
        self, config: Any, first: int, end: int, stored: Mapping[str, Tensor], mesh: Mesh, options: StageOptions
    ) -> None:
        """`stored` has what the rank stores of each tensor, as `Shard.take` gives it."""
        meta_model = MetaModel(config)
        self._mesh = mesh
        self._plan = ParallelPlan(meta_model, mesh.parallel)
        self.weights = ShardedWeights(_to_gather(meta_model, self._plan, mesh.rank, stored, options), mesh)
        self._gathered = set(map(id, self.weights.parameters.values()))
        super().__init__(config, first, end, dict(stored) | self.weights.parameters, mesh.device, options)
        self._routers.add_over_ranks = mesh.world.sum
        self._parallelize(first, end)

    def _holds(self, module: nn.Module) -> bool:
        return not all(parameter.is_meta for parameter in module.parameters())

    def _bind(self, meta_model: MetaModel, tensors: Mapping[str, Any], first: int, end: int) -> None:
        super()._bind(meta_model, tensors, first, end)
        self._blocks = meta_model.blocks
        for region in self._plan.regions:
            drop_repeated_biases(self._model, region, self._mesh.tensor)

    def _products(self, layer: Any, is_quantizable: bool, options: StageOptions) -> Products:
        if id(layer.weight) in self._gathered:  # A rounded copy would outlast the gathered weight.
            return PlainProducts(layer.weight, is_transposed(layer), layer.weight.dtype)
        return super()._products(layer, is_quantizable, options)

    def _parallelize(self, first: int, end: int) -> None:
        mesh = self._mesh
        model = self._model
        blocks = {index: self._blocks[index] for index in range(first, end)}
        self.weights.attach(blocks)
        for region in self._plan.regions:
            if self._holds(model.get_submodule(region.name)):
                parallelize_region(model, region, mesh.tensor)
        if self._plan.vocabulary:
            tokens = self._plan.vocabulary.range(mesh.tensor.rank)
            self.vocabulary = ShardedVocabulary(tokens, mesh.tensor)
            self.head_chunk_tokens *= mesh.tensor.size
            parallelize_embedding(model.get_input_embeddings(), tokens, mesh.tensor)
        for name, split in self._plan.experts.items():
            if self._holds(model.get_submodule(name)):
                parallelize_experts(model.get_submodule(name), split, mesh.expert, mesh.device)
        if mesh.context.size > 1:
            parallelize_context(model, list(blocks.values()), mesh.context)
        if self.is_first and mesh.parallel.sequence_shards > 1:
            blocks[first].register_forward_pre_hook(self._keep_own_positions, with_kwargs=True)

    def _keep_own_positions(self, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        shards = self._mesh.parallel.sequence_shards
        embedded = args[0] if args else kwargs["hidden_states"]
        own = embedded.chunk(shards, 1)[self._mesh.rank % shards].clone(memory_format=torch.contiguous_format)
        return ((own, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": own})

    def _run_decoder(self, inputs: StageInputs, uploaded: Mapping[str, Tensor]) -> Any:
        result = super()._run_decoder(inputs, uploaded)
        if self.is_last and len(result.last_hidden_state) != len(inputs.ids):
            raise InputError("it reshapes the blocks' output as if that had every position")
        if self.is_last and self._mesh.tensor.size > 1:  # Each part of the vocabulary needs all of these positions.
            result.last_hidden_state = all_gather(result.last_hidden_state, self._mesh.tensor, 1)
        return result

    def run(self, inputs: StageInputs, host_tensors: Mapping[str, Tensor]) -> Tensor:
        """Do as `forward` does, with the routers' tensors given."""
        output: Tensor = self._run_decoder(inputs, self._upload(inputs, host_tensors))
        return output

    def run_to_head(
        self, inputs: StageInputs, host_tensors: Mapping[str, Tensor], add: bool
    ) -> tuple[Tensor, HeadPass, dict[str, Tensor]]:
        """Return the states that predict this rank's targets, the head's pass over them, and what was uploaded."""
        uploaded = self._upload(inputs, host_tensors)
        return *self._run_to_head(inputs, uploaded, uploaded.get("candidates"), add), uploaded

    def refresh_weights(self) -> None:
        super().refresh_weights()
        self.weights.forget_weights()

    def release(self) -> None:
        super().release()
        self.weights.close()
