"""A config.json together with the model that it describes."""

import copy
from collections.abc import Mapping
from typing import Any

from swarm.model.meta_model import MetaModel, parse_config

# A config may give its blocks' kinds under one of these, which would contradict the list that replaces it.
_OLDER_KEYS = {"layers_block_type": ("hybrid_override_pattern", "layer_types"), "layer_types": ("layers_block_type",)}


class ModelShape:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.meta_model = MetaModel(parse_config(config))

    @property
    def parameters(self) -> int:
        """Those of the text decoder, with a tied embedding counted once."""
        return sum(part.size for part in self.meta_model.parts.values())

    def changed(self, changes: Mapping[str, Any]) -> "ModelShape":
        """Return the model with other values for some of its decoder's settings."""
        config = copy.deepcopy(self.config)
        section = config.setdefault("text_config", {}) if self.meta_model.layout else config
        for key in changes:
            for older in _OLDER_KEYS.get(key, ()):
                section.pop(older, None)
        for key, value in changes.items():
            stored = self.meta_model.config.attribute_map.get(key, key)
            if key in section:
                section[key] = value
            section[stored] = value
        return ModelShape(config)

    def changes_from(self, other: "ModelShape") -> dict[str, list[int]]:
        """Return the sizes in the decoder's config that differ, each as the other model's and then this one's."""
        before = other.meta_model.config.to_dict()
        after = self.meta_model.config.to_dict()
        sizes = (key for key, value in after.items() if type(value) is int and type(before.get(key)) is int)
        return {key: [before[key], after[key]] for key in sizes if before[key] != after[key]}
