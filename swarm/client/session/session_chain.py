"""The sessions behind one cache of the SDK."""

import secrets

from torch import Tensor

from swarm.client.adapter_snapshot import AdapterSnapshot
from swarm.client.block_inputs import BlockInputs
from swarm.client.client import Client
from swarm.client.session.remote_session import RemoteSession
from swarm.errors import BadCall

_OTHER_BLOCKS = "this cache was filled through other blocks than those that the model now runs: start a new one"


class SessionChain:
    """One `RemoteSession` for each segment of a model, in the order in which they run.

    A segment is a range of blocks with nothing local between them, so a model without edits has one. New tokens count
    only once they have passed through every segment.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._id = secrets.randbits(64)  # A worker takes all the sessions for one user.
        self._sessions: list[RemoteSession] = []
        self.length = 0
        self.restarts = 0
        self.prefix = AdapterSnapshot()  # Prefix tuning's keys and values.

    @property
    def rows(self) -> int:
        return self._sessions[0].rows if self._sessions else 0

    @property
    def route(self) -> list[tuple[str, range]]:
        return [hop for session in self._sessions for hop in session.route]

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def copy(self) -> "SessionChain":
        copy = SessionChain(self._client)
        copy.length = self.length
        copy.prefix = self.prefix
        for session in self._sessions:
            session.length = self.length
            copy._sessions.append(session.copy(id=copy._id))
        return copy

    def restart(self, prefix: AdapterSnapshot) -> None:
        """Begin again at the first token. Tokens that come again unchanged are not computed again."""
        self.length = 0
        self.restarts += 1
        self.prefix = prefix
        for session in self._sessions:
            session.restart(prefix)

    def reorder(self, rows: Tensor) -> None:
        for session in self._sessions:
            session.reorder(rows)
            self.prefix = session.prefix

    def end_of(self, segment: int) -> int:
        """Return the block before which a segment must end. Cached tokens may have been changed there."""
        if self.length and segment < len(self._sessions):
            return self._sessions[segment].blocks.stop
        return self._client.blocks.stop

    def session_for(self, segment: int, blocks: range, inputs: BlockInputs) -> RemoteSession:
        """Return the session that a call's segment is to append its inputs to."""
        sessions = self._sessions
        held = sessions[segment].blocks if segment < len(sessions) else None
        if held != blocks and not self.length:
            self._drop_from(segment)
            sessions.append(RemoteSession(self._client, blocks, id=self._id))
            sessions[segment].restart(self.prefix)
        elif held is None or held.start != blocks.start or held.stop < blocks.stop:
            raise BadCall(_OTHER_BLOCKS)
        sessions[segment].length = self.length
        if sessions[segment].blocks != blocks:
            sessions[segment : segment + 1] = sessions[segment].split(blocks.stop)
        if self.length and segment < len(sessions) - 1 and sessions[segment].changes_the_past(inputs):
            raise BadCall(
                "the adapter or the mask of cached tokens has changed, and they cannot be computed again through the "
                "model's hooks and local modules: start a new cache"
            )
        return sessions[segment]

    def commit(self, segments: int, tokens: int) -> None:
        """Count the tokens of a call that has run this many segments."""
        if self.length and segments != len(self._sessions):
            raise BadCall(_OTHER_BLOCKS)
        self._drop_from(segments)
        self.length += tokens

    def _drop_from(self, segment: int) -> None:
        for session in self._sessions[segment:]:
            session.close()
        del self._sessions[segment:]
