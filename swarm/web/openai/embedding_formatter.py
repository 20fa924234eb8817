"""The replies of /v1/embeddings."""

import base64
import json
from collections.abc import Iterator

import numpy as np

from swarm.client.generation.requests import Embedding, PromptLogprobs, TokenOutput
from swarm.web.api.errors import ApiError
from swarm.web.api.formatter import Formatter, quote
from swarm.web.api.pooling import Pooling
from swarm.web.openai.preprocess import PreparedEmbedding

_MIN_NORM = 1e-12


class EmbeddingFormatter(Formatter):
    def __init__(self, prepared: PreparedEmbedding, pooling: Pooling) -> None:
        super().__init__(is_stream=False)
        self._prepared = prepared
        self._pooling = pooling
        self._vectors: dict[int, np.ndarray] = {}

    def token(self, choice: int, output: TokenOutput) -> str:
        return ""

    async def prompt_output(self, prompt: int, output: PromptLogprobs | Embedding) -> None:
        assert isinstance(output, Embedding)
        vector = output.values.astype("<f4")
        dimensions = self._prepared.body.dimensions or len(vector)
        if dimensions > len(vector):
            raise ApiError(400, f"dimensions: the model's embeddings have {len(vector)}", "dimensions")
        vector = vector[:dimensions]
        if self._pooling.scales_by_root_of_length:
            vector *= len(self._prepared.inputs[prompt]) ** 0.5
        if self._pooling.normalizes:
            vector /= max(float(np.linalg.norm(vector)), _MIN_NORM)
        self._vectors[prompt] = vector

    def end(self) -> Iterator[str]:
        body = self._prepared.body
        yield f'{{"object":"list","model":{quote(body.model)},"data":['
        for index in range(len(self._prepared.inputs)):
            vector = self._vectors.pop(index)
            is_base64 = body.encoding_format == "base64"
            values = json.dumps(base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist())
            yield f'{"," if index else ""}{{"object":"embedding","index":{index},"embedding":{values}}}'
        tokens = self.usage.prompt_tokens
        yield f'],"usage":{{"prompt_tokens":{tokens},"total_tokens":{tokens}}}}}'
