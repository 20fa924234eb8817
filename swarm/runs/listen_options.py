"""Where `train` and `serve` listen."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ListenOptions:
    """The values of --listen, --advertise and --state, and the HTTP ports."""

    listen: str | None = None
    advertise: str | None = None
    state: Path | None = None
    http_ports: tuple[int | None, int | None] = None, None  # For HTTP and for HTTPS.
