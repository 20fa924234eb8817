"""The balance loss, from `transformers`' own function applied to one block and one sequence at a time."""

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


def balance_loss_and_loads(model, rows):
    """Return the mean over the blocks and over the rows' targets, and each block's share of tokens by expert."""
    top_k = model.config.num_experts_per_tok
    total = 0
    counts = 0
    for row in rows:
        logits = model.base_model(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits
        experts = logits[0].shape[-1]
        each = [load_balancing_loss_func((own,), experts, top_k) for own in logits]
        total += sum(each) / len(each) * sum(label != -100 for label in row["labels"][1:])
        counts += torch.stack([own.topk(top_k).indices.flatten().bincount(minlength=experts) for own in logits])
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    return total / targets, counts / counts.sum(1, keepdim=True)
