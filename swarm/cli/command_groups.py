"""The subcommands of `swarm key` and `swarm adapter`, with their options."""

from pathlib import Path
from typing import Annotated, Any

import typer

from swarm.cli.options import Json, Operator, StateFolder

key_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Create, list and revoke the API's keys.")
KeyName = Annotated[str, typer.Argument(help="The key's name, such as its holder's.")]


def _limit(text: str) -> Any:
    return typer.Option(min=1, max=(1 << 32) - 1, metavar="N", help=f"The most {text}, at each front end.")


@key_app.command("create")
def key_create(
    name: KeyName,
    rate: Annotated[int | None, _limit("requests a minute")] = None,
    token_rate: Annotated[int | None, _limit("prompt and completion tokens a minute")] = None,
    concurrency: Annotated[int | None, _limit("requests at a time")] = None,
    state: StateFolder = None,
    swarm: Operator = None,
    as_json: Json = False,
) -> None:
    """Create a key, and print it. Only its hash is kept."""
    from swarm.cli.keys import create_key
    from swarm.cli.operator import connect_as_operator
    from swarm.wire.api_pb2 import KeyLimits

    limits = KeyLimits(requests_per_minute=rate, tokens_per_minute=token_rate, concurrency=concurrency)
    with connect_as_operator(state, swarm) as coordinator:
        create_key(coordinator, name, limits, as_json)


@key_app.command("list")
def key_list(state: StateFolder = None, swarm: Operator = None, as_json: Json = False) -> None:
    """Show the keys, with their limits and usage."""
    from swarm.cli.keys import list_keys
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        list_keys(coordinator, as_json)


@key_app.command("revoke")
def key_revoke(name: KeyName, state: StateFolder = None, swarm: Operator = None, as_json: Json = False) -> None:
    """End a key at every front end, with its running requests."""
    from swarm.cli.keys import revoke_key
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        revoke_key(coordinator, name, as_json)


adapter_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Change a running swarm's LoRA adapters.")
AdapterName = Annotated[str, typer.Argument(help="The name that requests give as their model.")]


@adapter_app.command("add")
def adapter_add(
    name: AdapterName,
    path: Annotated[Path, typer.Argument(help="A PEFT folder on this machine.")],
    state: StateFolder = None,
    swarm: Operator = None,
    as_json: Json = False,
) -> None:
    """Offer an adapter through the API, in place of any of that name. It is kept across restarts."""
    from swarm.cli.adapters import add_adapter
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        add_adapter(coordinator, name, path.expanduser(), as_json)


@adapter_app.command("list")
def adapter_list(state: StateFolder = None, swarm: Operator = None, as_json: Json = False) -> None:
    """Show the adapters."""
    from swarm.cli.adapters import list_adapters
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        list_adapters(coordinator, as_json)


@adapter_app.command("remove")
def adapter_remove(name: AdapterName, state: StateFolder = None, swarm: Operator = None, as_json: Json = False) -> None:
    """Stop offering an adapter. Its running requests finish."""
    from swarm.cli.adapters import remove_adapter
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        remove_adapter(coordinator, name, as_json)
