"""What is derived from an API key's secret. protos/api.proto says who may know what."""

import hashlib
import secrets

SECRET_PREFIX = "sk-swarm-"
USAGE_FIELDS = "requests", "refused", "prompt_tokens", "completion_tokens"


def new_secret() -> str:
    """Return 192 random bits, which is too many to guess, so a fast hash is enough to store them."""
    return SECRET_PREFIX + secrets.token_hex(24)


def proof_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def verifier_of(proof: bytes) -> bytes:
    return hashlib.sha256(proof).digest()
