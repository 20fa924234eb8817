"""The check that a client's model is the one that the swarm serves."""

from swarm.client.client import Client
from swarm.errors import InputError
from swarm.model.skeleton import Skeleton, parse_config
from swarm.storage.fingerprint import fingerprint
from swarm.storage.models import ModelFiles
from swarm.storage.trained import open_model

_COSMETIC = {
    *("transformers_version", "_name_or_path", "architectures", "dtype", "use_cache", "output_router_logits"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "id2label", "label2id", "problem_type"),
}


def matching_files(client: Client, skeleton: Skeleton, name: str | None, revision: str | None) -> ModelFiles:
    served = client.spec.served
    files = open_model(name or served.name, revision or (served.revision if name in (None, served.name) else "main"))
    if revision is None and files.name == served.name and files.revision != served.revision:  # another spelling
        files = open_model(served.name, served.revision)
    own = parse_config((files.read_json("config.json") or {}) | {"output_router_logits": False}).to_dict()
    theirs, mismatch = client.config.to_dict(), f"{files.name} is not the model that the swarm serves, {served.name}"
    for key in ["model_type", *sorted(own.keys() & theirs.keys() - _COSMETIC)]:
        if own[key] != theirs[key]:
            raise InputError(f"{mismatch}: its {key} is {own[key]!r}, not {theirs[key]!r}")
    if fingerprint(skeleton, files) != served.fingerprint:
        raise InputError(f"{mismatch}: the weights differ")
    return files
