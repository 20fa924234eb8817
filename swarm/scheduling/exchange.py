"""A worker's part in moving parameter-sized data: the reduce, and both ends of a state transfer."""

from collections import Counter
from collections.abc import Iterator

from swarm.scheduling.ports import Engine, Payload, Piece, Post
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb


def _rank(split: pb.Split, worker: str) -> int:
    return [member.id for member in split.members].index(worker)


class Reducer:
    """One attempt: each piece is summed by its member (reduce-scatter), who sends it to the rest (all-gather)."""

    def __init__(self, me: str, reduce: pb.Reduce, engine: Engine, post: Post) -> None:
        self._me, self._engine, self._post = me, engine, post
        self.attempt, self._resync = reduce.attempt, reduce.resync
        self._others: dict[int, list[access.Peer]] = {}
        self._own: dict[tuple[int, int], tuple[Piece, set[str]]] = {}  # with the senders heard from
        self._awaited: dict[tuple[int, int], Piece] = {}
        self._squared_norm = 0.0
        for split in reduce.splits:
            self._scatter(split)
        self._report_if_done()

    @property
    def is_done(self) -> bool:
        return not self._own and not self._awaited

    def _scatter(self, split: pb.Split) -> None:
        members, group, rank = list(split.members), split.group, _rank(split, self._me)
        if len(members) == 1:
            self._squared_norm += self._engine.sum_alone(group)
            return
        self._others[group] = members[rank + 1 :] + members[:rank]
        for turn in range(split.pieces):  # each starts with another neighbour, so that no link is everyone's first
            piece = Piece(group, (rank + 1 + turn) % split.pieces, split.pieces)
            if piece.number % len(members) == rank:
                self._own[piece[:2]] = piece, set()
            else:
                self._awaited[piece[:2]] = piece
                parcel = pb.Contribution(attempt=self.attempt, group=group, piece=piece.number, sender=self._me)
                self._post.send(members[piece.number % len(members)], parcel, self._engine.contribution(piece))

    def receive(self, parcel: pb.Contribution | pb.Sum, payload: Payload) -> None:
        key = parcel.group, parcel.piece
        if isinstance(parcel, pb.Sum):
            if key in self._awaited:
                self._engine.put_sum(self._awaited[key], payload)
                del self._awaited[key]
                self._report_if_done()
            return
        if key not in self._own or parcel.sender in self._own[key][1]:
            return
        (piece, heard), others = self._own[key], self._others[parcel.group]
        self._engine.add_to_sum(piece, payload, is_first=not heard)
        heard.add(parcel.sender)
        if len(heard) == len(others):
            total, squared_norm = self._engine.finish_sum(piece, self._resync)
            self._squared_norm += squared_norm
            summed = pb.Sum(attempt=self.attempt, group=piece.group, piece=piece.number)
            for peer in others:
                self._post.send(peer, summed, total)
            del self._own[key]
            self._report_if_done()

    def _report_if_done(self) -> None:
        if self.is_done:
            self._post.report(pb.Reduced(attempt=self.attempt, squared_norm=self._squared_norm))


class Donation:
    def __init__(self, me: str, donate: pb.Donate, engine: Engine, post: Post) -> None:
        self._me, self._donate, self._engine, self._post = me, donate, engine, post
        for piece in self._pieces():
            parcel = pb.StatePiece(transfer=donate.transfer, group=piece.group, piece=piece.number)
            post.send(donate.joiner, parcel, engine.copy_state(piece))

    def _pieces(self) -> Iterator[Piece]:
        for split in self._donate.splits:
            for number in range(_rank(split, self._me), split.pieces, len(split.members)):
                yield Piece(split.group, number, split.pieces)

    def pass_on(self, update: pb.Update) -> None:
        """Call before applying the update, which uses up the sum."""
        for piece in self._pieces():
            parcel = pb.UpdatePiece(
                transfer=self._donate.transfer, group=piece.group, piece=piece.number, update=update
            )
            self._post.send(self._donate.joiner, parcel, None if update.skip else self._engine.copy_sum(piece))


class Arrival:
    """The optimizer works element by element, so each piece catches up by itself, as soon as its updates come."""

    def __init__(self, receive: pb.Receive, engine: Engine, post: Post) -> None:
        self._engine, self._post = engine, post
        self.transfer, self._first_commit = receive.transfer, receive.commit
        self.groups = [split.group for split in receive.splits]
        pieces = (Piece(split.group, n, split.pieces) for split in receive.splits for n in range(split.pieces))
        self._commits = dict.fromkeys(pieces, 0)
        self._totals = {split.group: split.pieces for split in receive.splits}
        self._early: dict[tuple[Piece, int], tuple[pb.Update, Payload]] = {}
        self._reached: Counter[int] = Counter()
        self.commit = 0  # that every piece has reached
        engine.allocate(receive.cut, self.groups)

    def receive(self, parcel: pb.StatePiece | pb.UpdatePiece, payload: Payload) -> None:
        piece = Piece(parcel.group, parcel.piece, self._totals[parcel.group])
        if isinstance(parcel, pb.UpdatePiece):
            if parcel.update.commit > self._commits[piece]:
                self._early[piece, parcel.update.base] = parcel.update, payload
        elif not self._commits[piece]:
            self._engine.put_state(piece, payload)
            self._advance(piece, self._first_commit)
        while following := self._early.pop((piece, self._commits[piece]), None):
            self._engine.apply_piece(piece, *following)
            self._advance(piece, following[0].commit)

    def _advance(self, piece: Piece, commit: int) -> None:
        self._commits[piece] = commit
        self._reached[commit] += 1
        if self._reached[commit] == len(self._commits):
            self.commit = commit
            self._post.report(pb.Loaded(commit=commit, transfer=self.transfer))
