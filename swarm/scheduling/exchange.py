"""A worker's part in moving parameter-sized data: the reduce, and both ends of a state transfer."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from swarm.scheduling.ports import BadParcel, Engine, Payload, Piece, Post
from swarm.scheduling.sketches import Sketch
from swarm.scheduling.transfers import MAX_LOG
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb


def _rank(split: pb.Split, worker: str) -> int:
    return [member.id for member in split.members].index(worker)


def _owner(split: pb.Split, piece: int) -> access.Peer:
    return split.members[piece % len(split.members)]


def _plus(a: Sketch, b: Sketch) -> list[float]:
    return [x + y for x, y in itertools.zip_longest(a, b, fillvalue=0.0)]


class Reducer:
    """One attempt: each piece is summed by its member (reduce-scatter), who sends it to the rest (all-gather)."""

    def __init__(self, me: str, reduce: pb.Reduce, engine: Engine, post: Post) -> None:
        self._me, self._engine, self._post = me, engine, post
        self.attempt, self._resync, self._is_traced = reduce.attempt, reduce.resync, reduce.is_traced
        self._splits = {split.group: split for split in reduce.splits}
        self._others: dict[int, list[access.Peer]] = {}
        self._own: dict[tuple[int, int], tuple[Piece, set[str]]] = {}  # with the senders not yet heard from
        self._awaited: dict[tuple[int, int], Piece] = {}
        self._receipts: dict[tuple[int, str], pb.Receipt] = {}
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
            squared_norm = self._receipt(group, self._me).squared_norm = self._engine.sum_alone(group)
            self._squared_norm += squared_norm
            return
        self._others[group] = members[rank + 1 :] + members[:rank]
        for turn in range(split.pieces):  # each starts with another neighbour, so that no link is everyone's first
            piece = Piece(group, (rank + 1 + turn) % split.pieces, split.pieces)
            if piece.number % len(members) == rank:
                self._own[piece[:2]] = piece, {peer.id for peer in self._others[group]}
            else:
                self._awaited[piece[:2]] = piece
                parcel = pb.Contribution(attempt=self.attempt, group=group, piece=piece.number, sender=self._me)
                self._post.send(_owner(split, piece.number), parcel, self._engine.contribution(piece))

    def receive(self, parcel: pb.Contribution | pb.Sum, payload: Payload) -> None:
        key = parcel.group, parcel.piece
        if isinstance(parcel, pb.Sum):
            if key in self._awaited and parcel.sender == _owner(self._splits[parcel.group], parcel.piece).id:
                self._engine.put_sum(self._awaited[key], payload, self._resync)
                self._note_sum(self._awaited.pop(key), parcel.sender, payload)
                self._report_if_done()
            return
        if key not in self._own or parcel.sender not in self._own[key][1]:
            return
        (piece, unheard), others = self._own[key], self._others[parcel.group]
        self._engine.add_to_sum(piece, payload, is_first=len(unheard) == len(others))
        unheard.remove(parcel.sender)
        self._note_contribution(piece, parcel.sender, payload)
        if not unheard:
            total, squared_norm = self._engine.finish_sum(piece, self._resync)
            self._squared_norm += squared_norm
            summed = pb.Sum(attempt=self.attempt, group=piece.group, piece=piece.number, sender=self._me)
            for peer in others:
                self._post.send(peer, summed, total)
            self._note_contribution(piece, self._me, self._engine.contribution(piece))
            self._note_sum(piece, self._me, total)
            del self._own[key]
            self._report_if_done()

    def _receipt(self, group: int, sender: str) -> pb.Receipt:
        return self._receipts.setdefault((group, sender), pb.Receipt(group=group, sender=sender))

    def _note_contribution(self, piece: Piece, sender: str, payload: Payload) -> None:
        if self._is_traced:
            receipt = self._receipt(piece.group, sender)
            receipt.contribution[:] = _plus(receipt.contribution, self._engine.sketch(piece, payload)[0])

    def _note_sum(self, piece: Piece, sender: str, payload: Payload) -> None:
        if self._is_traced:
            receipt, (sketch, squared_norm) = self._receipt(piece.group, sender), self._engine.sketch(piece, payload)
            receipt.sum[:] = _plus(receipt.sum, sketch)
            receipt.squared_norm += squared_norm

    def _report_if_done(self) -> None:
        if self.is_done:
            receipts = self._receipts.values() if self._is_traced else ()
            self._post.report(pb.Reduced(attempt=self.attempt, squared_norm=self._squared_norm, receipts=receipts))


def _pieces(splits: Iterable[pb.Split]) -> Iterator[tuple[Piece, pb.Split]]:
    return ((Piece(split.group, n, split.pieces), split) for split in splits for n in range(split.pieces))


class _Shares:
    """Sketches of each donor's share of the state, at one commit."""

    def __init__(self) -> None:
        self._sketches: dict[tuple[int, int], Sketch] = defaultdict(list)

    def add(self, piece: Piece, split: pb.Split, sketch: Sketch) -> None:
        key = piece.group, piece.number % len(split.members)
        self._sketches[key] = _plus(self._sketches[key], sketch)

    def report(self, transfer: int, commit: int) -> pb.Attested:
        shares = [pb.Share(group=group, donor=rank, sketch=sketch) for (group, rank), sketch in self._sketches.items()]
        return pb.Attested(transfer=transfer, commit=commit, shares=shares)


class Donation:
    """A worker that is not among a split's members is only a witness to it."""

    def __init__(self, me: str, donate: pb.Donate, commit: int, engine: Engine, post: Post) -> None:
        self._me, self._donate, self._engine, self._post = me, donate, engine, post
        self._own = [piece for piece, split in _pieces(donate.splits) if _owner(split, piece.number).id == me]
        for piece in self._own:
            parcel = pb.StatePiece(transfer=donate.transfer, group=piece.group, piece=piece.number, sender=me)
            post.send(donate.joiner, parcel, engine.copy_state(piece))
        self.attest(commit)

    def pass_on(self, update: pb.Update) -> None:
        """Call before applying the update, which uses up the sum."""
        for piece in self._own:
            parcel = pb.UpdatePiece(
                transfer=self._donate.transfer, group=piece.group, piece=piece.number, update=update, sender=self._me
            )
            self._post.send(self._donate.joiner, parcel, None if update.skip else self._engine.copy_sum(piece))

    def attest(self, commit: int) -> None:
        if seed := self._donate.seed:
            shares = _Shares()
            for piece, split in _pieces(self._donate.splits):
                shares.add(piece, split, self._engine.sketch_state(piece, seed))
            self._post.report(shares.report(self._donate.transfer, commit))


class Arrival:
    """The optimizer works element by element, so each piece catches up by itself, as soon as its updates come."""

    def __init__(self, receive: pb.Receive, engine: Engine, post: Post) -> None:
        self._engine, self._post = engine, post
        self.transfer, self._first_commit, self._seed = receive.transfer, receive.commit, receive.seed
        self._splits = {split.group: split for split in receive.splits}
        self.groups = list(self._splits)
        self._commits = dict.fromkeys((piece for piece, _ in _pieces(receive.splits)), 0)
        self._early: dict[tuple[Piece, int], tuple[pb.Update, Payload]] = {}
        self._reached: Counter[int] = Counter()
        self._shares: dict[int, _Shares] = defaultdict(_Shares)
        self.commit = 0  # that every piece has reached
        engine.allocate(receive.cut, self.groups)

    def receive(self, parcel: pb.StatePiece | pb.UpdatePiece, payload: Payload) -> None:
        split = self._splits.get(parcel.group)
        if split is None or parcel.piece >= split.pieces or parcel.sender != _owner(split, parcel.piece).id:
            return
        piece = Piece(parcel.group, parcel.piece, split.pieces)
        if isinstance(parcel, pb.UpdatePiece):
            if len(self._early) > MAX_LOG * len(self._commits):
                raise BadParcel("updates that follow from nothing")
            if parcel.update.commit > max(self._commits[piece], parcel.update.base):
                self._early[piece, parcel.update.base] = parcel.update, payload
        elif not self._commits[piece]:
            self._engine.put_state(piece, payload)
            self._advance(piece, self._first_commit)
        while self._commits[piece] and (following := self._early.pop((piece, self._commits[piece]), None)):
            self._engine.apply_piece(piece, *following)
            self._advance(piece, following[0].commit)

    def _advance(self, piece: Piece, commit: int) -> None:
        self._commits[piece] = commit
        self._reached[commit] += 1
        if self._seed:
            self._shares[commit].add(piece, self._splits[piece.group], self._engine.sketch_state(piece, self._seed))
        if self._reached[commit] == len(self._commits):
            self.commit = commit
            if self._seed:
                self._post.report(self._shares.pop(commit).report(self.transfer, commit))
            self._post.report(pb.Loaded(commit=commit, transfer=self.transfer))
