"""Follows a model's list of blocks as it is at each call, whatever has been deleted, repeated, hooked or wrapped.

Bare blocks that follow each other as they do in the served model form a segment, which takes one trip to the workers.
Any other member of the list runs on this machine, and each block that it calls is a segment of its own.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from swarm.client.client import Client
from swarm.client.hf.block_arguments import BlockArguments
from swarm.client.hf.decoder_call import DecoderCall
from swarm.client.hf.edit_checks import CheckedBlock, has_user_hooks
from swarm.client.hf.family_code import FamilyCode
from swarm.client.hf.module_records import ModuleRecord
from swarm.errors import BadCall
from swarm.model.serving.family_hooks import block_input, block_output
from swarm.model.side_inputs import has_side_inputs

_SIDE_INPUTS = (
    "this model's blocks share embeddings, keys and values, so on a swarm they cannot be hooked, wrapped or rearranged"
)


class _ThreadState(threading.local):
    router: "BlockRouter | None" = None


_thread = _ThreadState()


class RemoteBlock:
    """Stands in for a block's forward method. A deep copy of the block gets one of its own."""

    def __init__(self, block: nn.Module, index: int, record: ModuleRecord, code: FamilyCode, client: Client) -> None:
        self.block = block
        self.index = index
        self.client = client
        self._record = record
        self._code = code
        self._checked: CheckedBlock | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts unchecked."""
        return vars(self) | {"_checked": None}

    def checked(self) -> CheckedBlock:
        """Return the block as it is now, or raise BadCall if it has an edit that the workers cannot follow."""
        checked = self._checked
        if checked is None or checked.detector.has_changed():
            checked = CheckedBlock(self.block, self.index, self._record, self._code, self.client.config)
            self._checked = checked
        return checked

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _thread.router is None:
            raise BadCall("a remote block cannot be called by itself")
        return _thread.router.run_block(self, args, kwargs)


def _bare_block(member: Any) -> RemoteBlock | None:
    """Return the remote block that a member of the list is, if no code of the user's runs around it."""
    forward = getattr(member, "__dict__", {}).get("forward")
    if isinstance(forward, RemoteBlock) and forward.block is member and not has_user_hooks(member):
        return forward
    return None


def _check_local_member(member: Any, position: int) -> None:
    """Refuse the copies of a block whose differences from it would be lost."""
    if not isinstance(member, nn.Module):
        return
    if "modules_to_save" in member._modules:
        raise BadCall(f"modules_to_save cannot take the whole of block {position}: name the modules in it")
    for module in (member, *member.children()):
        forward = vars(module).get("forward")
        if isinstance(forward, RemoteBlock) and forward.block is not module:
            raise BadCall(f"layer {position} is a shallow copy of a remote block: use copy.deepcopy, or wrap the block")


class _LoopMember:
    """What the family's loop finds in place of a member of its list."""

    def __init__(self, router: "BlockRouter", position: int, member: Any) -> None:
        self._router = router
        self._position = position
        self._member = member

    def __getattr__(self, name: str) -> Any:
        return getattr(self._member, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._router.run_member(self._position, args, kwargs)


def loop_members(_decoder: Any) -> list[_LoopMember]:
    """Return the list that the family's loop goes through in this thread's call."""
    router = _thread.router
    assert router
    return [_LoopMember(router, position, member) for position, member in enumerate(router.members)]


class BlockRouter:
    """Runs the members of the list of blocks for one call."""

    def __init__(
        self,
        client: Client,
        call: DecoderCall,
        members: Sequence[Any],
        block_type: type,
        config: Any,
        per_block_settings: dict[str, list[Any]],
        every_block: bool,
    ) -> None:
        """`per_block_settings` are the served config's. With `every_block`, each block's output is needed."""
        self.members = members
        self._client = client
        self._call = call
        self._block_type = block_type
        self._settings = vars(config)
        self._loop_end = config.num_hidden_layers  # Some families stop there, and others go through the whole list.
        self._per_block_settings = per_block_settings
        self._every_block = every_block
        self._returns_tuples = client.spec.served.blocks_return_tuples
        self._has_side_inputs = has_side_inputs(client.config)
        self._position: int | None = None  # The member that is running.
        self._arguments: BlockArguments | None = None  # It is set while a local member runs.
        self._outputs: deque[Tensor | None] = deque()  # Those of the segment's remaining blocks, where they are known.

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = _thread.router
        _thread.router = self
        try:
            yield
        finally:
            _thread.router = outer

    def run_member(self, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        member = self.members[position]
        self._position = position
        try:
            if not (self._outputs or _bare_block(member)):
                return self._run_local_member(position, args, kwargs)
            if self._every_block:
                return member(*args, **kwargs)  # `transformers` collects hidden states with hooks.
            return self.run_block(member.forward, args, kwargs)
        finally:
            self._position = None
            self._arguments = None

    def _run_local_member(self, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        member = self.members[position]
        if self._has_side_inputs:
            raise BadCall(_SIDE_INPUTS)
        _check_local_member(member, position)
        arguments = BlockArguments(self._block_type, args, kwargs)
        self._arguments = arguments
        output = member(*arguments.args, **arguments.kwargs)
        # The later blocks get the same tensors, so a change in place would reach them.
        arguments.check(arguments.args, arguments.kwargs, f"the layers after layer {position}")
        return output

    def run_block(self, block: RemoteBlock, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a block's output. Unless every block's is wanted, a segment's others just pass on their input."""
        if self._position is None:
            raise BadCall("a remote block cannot be called by itself")
        hidden = block_input(args, kwargs)
        if not self._outputs:
            if self._arguments:
                self._arguments.check(args, kwargs, f"block {block.index}")
                segment = [self._check(block, self._position)]
            else:
                segment = self._segment_from(block, self._position)
            outputs = self._call.run(segment, hidden, self._every_block)
            self._outputs.extend(outputs.get(checked.index) for checked in segment)
        output = self._outputs.popleft()
        return block_output(hidden if output is None else output, self._returns_tuples)

    def _segment_from(self, first: RemoteBlock, start: int) -> list[CheckedBlock]:
        segment = [self._check(first, start)]
        end = self._call.end_of_segment
        for position in range(start + 1, len(self.members)):
            block = _bare_block(self.members[position])
            if block is None or block.index != segment[-1].index + 1 or block.index == end:
                break
            if position == self._loop_end:
                break
            checked = self._check(block, position)
            if checked.has_dropout != segment[0].has_dropout:
                break
            segment.append(checked)
        return segment

    def _check(self, block: RemoteBlock, position: int) -> CheckedBlock:
        """Check a block, and that it may run in this place of the list."""
        if block.client is not self._client and block.client.spec.run != self._client.spec.run:
            raise BadCall(f"layer {position} is a block of a model that another swarm serves")
        if block.index != position and self._has_side_inputs:
            raise BadCall(_SIDE_INPUTS)
        if block.index != position and self._call.has_prefix:
            raise BadCall("prefix tuning needs the blocks in their original places")
        for name, served in self._per_block_settings.items():
            entries = self._settings.get(name) or ()
            if position >= len(entries) or entries[position] != served[block.index]:
                raise BadCall(
                    f"config.{name}[{position}] must be {served[block.index]!r}, which the workers use for block "
                    f"{block.index}: where you rearrange the blocks, rearrange that list in the same way"
                )
        return block.checked()
