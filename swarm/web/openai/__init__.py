"""OpenAI's routes. A new request field is declared in `protocol.py`, and put to use in `preprocess.py`.

Helper processes load `protocol`, `preprocess`, `logprobs` and `tokenization`, so those must not import torch.
"""
