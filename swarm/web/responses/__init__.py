"""OpenAI's Responses API. Only `routes` and `formatter` may import torch, as helper processes run the rest."""
