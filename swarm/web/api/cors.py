"""Lets pages from chosen origins call the API. They still need a key."""

from collections.abc import Collection

from aiohttp import web

_PREFLIGHT_SECONDS = 600


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def cors_headers(request: web.Request, origins: Collection[str]) -> dict[str, str]:
    """Return the headers for the answer to a request. Without them, a browser keeps that answer from the page."""
    origin = request.headers.get("Origin")
    if origin is None or not ("*" in origins or origin in origins):
        return {}
    headers = {"Access-Control-Allow-Origin": "*" if "*" in origins else origin, "Vary": "Origin"}
    if not is_preflight(request):
        return headers | {"Access-Control-Expose-Headers": "Retry-After"}
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return headers | {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }
