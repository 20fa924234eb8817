"""Tiny models and data for `swarm compress`, and its result as `transformers` opens it."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from swarm.compress.job import Compression
from swarm.compress.options import CompressOptions
from swarm.coordinator.events import Reporter
from tests.support.tiny_models import VOCABULARY, class_for, save_tiny_model

SEQ_LEN = 32


def random_rows(count, seed):
    return torch.randint(3, VOCABULARY, (count, SEQ_LEN), generator=torch.Generator().manual_seed(seed))


HELD_OUT = random_rows(4, 1)


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    return str(path)


def write_text_rows(path, count, column="text"):
    path.write_text("".join(json.dumps({column: f"Row {row} says {row**3}."}) + "\n" for row in range(count)))
    return str(path)


def save_model(folder, family="llama", **changes):
    """Its norms and biases are random too, so that a mistake in scaling or cutting them shows."""
    name = save_tiny_model(folder, family, **changes)
    tensors = load_file(Path(name, "model.safetensors"))
    for key, tensor in tensors.items():
        if tensor.ndim == 1 and key.endswith((".weight", ".bias")):
            tensor += 0.2 * torch.randn_like(tensor)
    save_file(tensors, Path(name, "model.safetensors"), {"format": "pt"})
    return name


def compress(model, destination, on_event=lambda event: None, device="cpu", **options):
    """Compress in this process, and return the events."""
    folder = Path(destination).parent
    if "data" not in options:
        options["data"] = [write_rows(folder / "calibration.jsonl", random_rows(16, 0))]
        options["eval_data"] = [write_rows(folder / "held-out.jsonl", HELD_OUT)]
    events = []
    chosen = CompressOptions(**{"samples": 16, "eval_samples": len(HELD_OUT), "seq_len": SEQ_LEN} | options)
    Compression(str(model), str(destination), chosen, torch.device(device), Reporter(events.append, on_event)).run()
    return events


def open_with_transformers(folder):
    """Every tensor of the model must come from the files, and every tensor of the files must be used."""
    kind = class_for(AutoConfig.from_pretrained(folder))
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval()


@torch.no_grad()
def log_probs(model, ids=HELD_OUT):
    return model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1)


def perplexity(model, ids=HELD_OUT):
    return float(log_probs(model, ids).gather(2, ids[:, 1:, None]).mean().neg().exp())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
