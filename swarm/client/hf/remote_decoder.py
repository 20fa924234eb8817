"""Runs the family's own forward pass on the client, with blocks that get their outputs from the swarm."""

import functools
import inspect
from typing import Any

from transformers import AttentionInterface

from swarm.client.client import Client
from swarm.client.hf.block_router import BlockRouter, RemoteBlock, loop_members
from swarm.client.hf.decoder_call import DecoderCall
from swarm.client.hf.edit_checks import DecoderCheck, MixedBatch, refuse_global_hooks, remove_peft_hooks
from swarm.client.hf.forking import refuse_in_forked_child
from swarm.client.hf.module_records import ModuleRecord
from swarm.client.hf.peft_adapters import check_config
from swarm.errors import BadCall
from swarm.model.meta_model import MetaModel
from swarm.model.serving.family_hooks import skip_attention_masks
from swarm.model.serving.kv_cache import CACHE

# The local modules use these arguments, or a local model with SDPA ignores them too. Any other would be lost.
_SUPPORTED_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "use_cache", CACHE),
    *("output_hidden_states", "tie_last_hidden_states", "return_dict", "num_items_in_batch", "shift_labels"),
    *("ignore_index", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    "logits_to_keep",
}
_REQUIRED_CONFIG = {"is_causal": True, "output_router_logits": False, "output_attentions": False}


def _refuse_attention(*_args: Any, **_kwargs: Any) -> None:
    raise BadCall("a model's masks and cache are on the workers, so it cannot run a local attention layer")


@functools.cache
def _routing_class(family: type, list_name: str) -> type:
    """Return a subclass whose list of blocks is the router's. `transformers` knows a class by its name."""
    return type(family.__name__, (family,), {"__module__": family.__module__, list_name: property(loop_members)})


class RemoteDecoder:
    """Takes over the forward methods of a model's decoder and of its blocks."""

    def __init__(self, meta_model: MetaModel, client: Client) -> None:
        self.client = client
        self.module = meta_model.decoder
        self._model = meta_model.model
        self._list_name = meta_model.blocks_name.rpartition(".")[2]
        self._block_type = type(meta_model.blocks[0])
        self._argument_names = list(inspect.signature(self.module.forward).parameters)
        skip_attention_masks(self._model.config)
        AttentionInterface.register(self._model.config._attn_implementation, _refuse_attention)
        records = [ModuleRecord(block) for block in meta_model.blocks]
        self._decoder_check = DecoderCheck(self.module, set().union(*(record.types() for record in records)))
        self.module.forward = self.forward
        for index, block in enumerate(meta_model.blocks):
            block.forward = RemoteBlock(block, index, records[index], self._decoder_check.code, client)

    def forward(self, *args: Any, **options: Any) -> Any:
        options.update(zip(self._argument_names, args, strict=False))
        cache = options.pop("cache", None)
        past_key_values = options.pop("past_key_values", None)
        if past_key_values is not None:
            cache = past_key_values
        self._check(options)
        call = DecoderCall(self.client, self.module, options, cache)
        options[CACHE] = call.cache
        options["use_cache"] = call.use_cache
        try:
            with self._router(call, options).active():
                output = type(self.module).forward(self._routing_view(), **options)
        except MixedBatch:
            remove_peft_hooks(self._model)
            raise
        call.finish()
        return output

    def _router(self, call: DecoderCall, options: dict[str, Any]) -> BlockRouter:
        config = self.module.config
        wanted = (options.get("output_hidden_states"), config.output_hidden_states)
        every_block = any(each is not None and each is not False for each in wanted)  # It may also be some indices.
        members = list(getattr(self.module, self._list_name))
        settings = self._decoder_check.per_block_settings
        return BlockRouter(self.client, call, members, self._block_type, config, settings, every_block)

    def _routing_view(self) -> Any:
        """Return an object that shares the decoder's attributes, but whose loop goes through the router."""
        family: Any = type(self.module)
        view: Any = object.__new__(_routing_class(family, self._list_name))
        object.__setattr__(view, "__dict__", vars(self.module))
        return view

    def _check(self, options: dict[str, Any]) -> None:
        """Refuse the arguments, settings and edits that would not reach the remote blocks."""
        refuse_in_forked_child()
        for name, value in options.items():
            default = name == "is_causal"  # Every other flag is off by default.
            if name not in _SUPPORTED_ARGUMENTS and value is not None and value is not default:
                raise BadCall(f"{name} cannot be honoured, because the blocks run on other machines")
        for name, value in _REQUIRED_CONFIG.items():
            if getattr(self.module.config, name, value) != value:
                raise BadCall(f"config.{name} must stay {value}, because the blocks run on other machines")
        for config in getattr(self._model, "peft_config", {}).values():
            check_config(config)
        refuse_global_hooks()
        self._decoder_check.check(self.module)
