"""The API's front end, apart from any wire format. `front_end.py` lists the steps of a request.

Helper processes load `errors`, `parsing`, `prompter`, `pooling` and `token_table`, so those must not import torch.
"""
