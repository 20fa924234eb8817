"""What the commands of a swarm's operator share."""

import sys
from contextlib import closing
from pathlib import Path

from pytimeparse2 import parse

from swarm.coordinator.state_dir import LOCAL_OPERATOR, running_swarms
from swarm.errors import InputError, SwarmError
from swarm.wire import api_pb2 as api
from swarm.wire.auth.pki import parse_invite
from swarm.wire.coordinator_channel import CoordinatorChannel, connect


def seconds_in(text: str, option: str = "--expires") -> int:
    try:
        if (seconds := parse(text, raise_exception=True)) and 1 <= seconds < 1 << 32:
            return int(seconds)
    except ValueError:
        pass
    raise InputError(f"{option} takes a time such as 90s, 12h or 7d, not {text!r}")


def _operators_invite(state: Path | None) -> str:
    if state is None:
        if len(running := running_swarms()) != 1:
            found = f"these are running here: {', '.join(map(str, running))}" if running else "none is running here"
            raise InputError(f"name the swarm with --state DIR, or with the operator's invite as --swarm; {found}")
        (state,) = running
    try:
        return (state / LOCAL_OPERATOR).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        raise InputError(f"{state} is not a swarm's state folder, or is another user's") from None


def connect_as_operator(state: Path | None, invite: str | None) -> closing[CoordinatorChannel]:
    """Connect to the swarm that a state folder or an operator's invite names, or else to the one running here."""
    return closing(connect(parse_invite(invite if invite and not state else _operators_invite(state))))


def check_rollout(rollout: api.Rollout) -> None:
    """Warn of front ends that have not applied a change yet, and raise SwarmError if any cannot."""
    if rollout.unconfirmed:
        print(f"warning: {rollout.unconfirmed} front end(s) have not confirmed it yet", file=sys.stderr)
    if rollout.silent:
        text = "fell silent lately; one that is only cut off takes the key until it is back"
        print(f"warning: {rollout.silent} front end(s) {text}", file=sys.stderr)
    if rollout.errors:
        raise SwarmError(f"the change was made, but is not in force everywhere: {'; '.join(rollout.errors)}")
