"""The proof that a served model works: one token through every block."""

import torch

from swarm.client.chain import Chain
from swarm.client.client import Client
from swarm.client.inputs import Inputs


def probe(invite: str) -> None:
    client = Client(invite)
    try:
        hidden = torch.randn(1, 1, client.config.hidden_size, generator=torch.Generator(), dtype=client.dtype)
        Chain(client).run(Inputs(hidden, torch.zeros(1, 1, dtype=torch.long)))
    finally:
        client.close()
