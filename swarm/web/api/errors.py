"""The errors that the API answers with."""

from typing import Any

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """An HTTP status and its reason. `param` is the field of the request that caused it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry_after: int = 1
    ) -> None:
        super().__init__(status, message, param, code, retry_after)  # With these, it can be pickled.
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after = retry_after  # In seconds. It is sent with 429 and 503.

    def __str__(self) -> str:
        return self.message


def openai_error(error: ApiError) -> dict[str, Any]:
    """Return the body of an error in OpenAI's shape."""
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def unsupported(name: str) -> ApiError:
    return ApiError(400, f"{name} is not supported", name, "unsupported_parameter")


def too_long(context: int, field: str, took: str, asked: int | None = None) -> ApiError:
    message = f"the model's maximum context length is {context} tokens, and the {field} took {took}"
    if asked:
        message += f" with {asked} more asked for"
    return ApiError(400, message, field, "context_length_exceeded")
