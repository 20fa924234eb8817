"""Every route of the API."""

from swarm.web.anthropic.routes import ANTHROPIC_ENDPOINTS
from swarm.web.api.endpoint import Endpoint
from swarm.web.openai.routes import OPENAI_ENDPOINTS
from swarm.web.responses.routes import ResponseRoutes


def all_endpoints() -> list[Endpoint]:
    """Each front end calls this once, so routes that keep state can make it here."""
    return [*OPENAI_ENDPOINTS, *ResponseRoutes().endpoints(), *ANTHROPIC_ENDPOINTS]
