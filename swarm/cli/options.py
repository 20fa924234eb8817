"""The arguments and options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class OffloadPlace(StrEnum):
    host = "host"
    disk = "disk"


Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Also print the tracebacks of unexpected errors.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where the coordinator listens.")]
Advertise = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="The address to put in invites.")]
StateFolder = Annotated[
    Path | None, typer.Option("--state", metavar="DIR", help="The folder for the swarm's key, port and invites.")
]
Invite = Annotated[str, typer.Argument(envvar="SWARM_INVITE", show_default=False, help="An invite to the swarm.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads for each worker.")]
MaxBlocks = Annotated[int | None, typer.Option(min=1, help="The most blocks that a worker holds.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="The memory that a worker may use, as in 8GiB.")]


Operator = Annotated[str | None, typer.Option(metavar="INVITE", envvar="SWARM_OPERATOR", help="The operator's invite.")]


HttpPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="The loopback port of the dashboard, metrics and API.")
]
HttpsPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="A TLS port for the same, where the coordinator listens.")
]
Offload = Annotated[
    OffloadPlace | None,
    typer.Option(help="Serve the blocks that do not fit too, slowly, from a GPU's host memory or from disk."),
]
RunFile = Annotated[Path, typer.Argument(metavar="RUN.yaml", help="The run file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the run file, as in optimizer.lr=3e-5.")
]
Address = Annotated[
    str | None, typer.Option(metavar="URL", help="The address of Ray's dashboard; by default port 8265 here.")
]
ClusterFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The file that `ray up` was given, to go through SSH.")
]
Job = Annotated[str | None, typer.Argument(help="A job's id; by default the running job, or else the newest.")]

# These are the options of the API, in `serve` and in `api`.
Adapters = Annotated[
    list[str] | None, typer.Option(metavar="NAME=PATH", help="A LoRA adapter to offer through the API.")
]
Draft = Annotated[str | None, typer.Option(metavar="MODEL", help="A small draft model for speculative decoding.")]
Speculate = Annotated[int | None, typer.Option(help="The most draft tokens in a speculative step; 0 for none.")]
MaxRequests = Annotated[int | None, typer.Option(help="The most prompts at a time; beyond it the API answers 429.")]
Head = Annotated[
    str | None, typer.Option(metavar="auto|here|workers", help="Where the API runs the LM head and samples.")
]
GenerationConfig = Annotated[
    bool, typer.Option(help="Whether the model's generation_config.json sets the API's defaults for sampling.")
]
CorsOrigins = Annotated[
    list[str] | None, typer.Option(metavar="ORIGIN", help="An origin whose pages may call the API, or * for any.")
]
