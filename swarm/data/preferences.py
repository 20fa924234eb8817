"""From preference rows to examples: pairs for DPO, and labelled answers for KTO."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from swarm.data.example import Example
from swarm.data.rows import Record
from swarm.data.tokenization import Encoded, Encoder, Tokenized
from swarm.errors import BadRow
from swarm.model.labels import DESIRABLE, IGNORED

IDENTICAL = "the chosen and the rejected answer are identical, so the pair teaches nothing"
MADE_IDENTICAL = "truncation to data.seq_len makes the two answers identical, so the pair teaches nothing"


class PairEncoder(Encoder):
    """An example is the chosen sequence, with the rejected one as its companion."""

    def _add_examples(self, rows: list[tuple[Record, str]], result: Encoded) -> None:
        for sequences in self._each_row(rows, result):
            chosen, rejected = sequences
            if chosen.targets and rejected.targets:
                result.examples.append(chosen._replace(companions=(rejected,)))
            else:
                result.without_targets += 1

    def _each_row(self, rows: list[tuple[Record, str]], result: Encoded) -> Iterator[list[Example]]:
        """Yield the sequences of each usable row's answers, and count the others."""
        places = []
        remarks = Encoded()
        for place in range(2):
            own = Encoded()
            answers = [record["answers"][place] for record, _ in rows if place < len(record.get("answers", ()))]
            places.append(iter(self._examples(answers, own)))
            remarks.warnings |= own.warnings  # A warning about both answers counts one row.
        result.warnings += remarks.warnings
        for record, where in rows:
            if "answers" not in record:
                result.without_targets += 1
                continue
            tokenized = [next(place) for place in places[: len(record["answers"])]]
            try:
                sequences = [self._sequence(each, record, where) for each in tokenized]
            except BadRow as problem:
                result.bad.append(f"{where}: {problem}")
                continue
            whole = [each.ids for each in tokenized if isinstance(each, Tokenized)]
            self._count(record["answers"][0], max(map(len, whole)), result)
            if len(whole) == 2 and whole[0][: self.seq_len] == whole[1][: self.seq_len]:
                result.warnings[IDENTICAL if whole[0] == whole[1] else MADE_IDENTICAL] += 1
            yield [
                sequence._replace(per_sequence={**sequence.per_sequence, DESIRABLE: is_desirable})
                for sequence, is_desirable in zip(sequences, record["desirable"], strict=True)
            ]


class VerdictEncoder(PairEncoder):
    """Each answer is an example of its own."""

    def _add_examples(self, rows: list[tuple[Record, str]], result: Encoded) -> None:
        for sequences in self._each_row(rows, result):
            usable = [sequence for sequence in sequences if sequence.targets]
            result.examples += usable
            result.without_targets += not usable
            result.desirable += sum(sequence.per_sequence[DESIRABLE] for sequence in usable)


def _partners(prompts: Sequence[bytes]) -> list[int]:
    """Return the place of the example whose answer each one gets. A negative place counts from the end.

    Neighbours with one prompt, as a pair's two answers are, get the answers of as many examples before them all.
    """
    partners: list[int] = []
    for _, group in itertools.groupby(prompts):
        first = len(partners)
        count = len(list(group))
        others = len(prompts) - count
        if not others:
            return list(range(-1, count - 1))
        partners += [first - 1 - distance % others for distance in reversed(range(count))]
    return partners


def mismatched(examples: Sequence[Example], seq_len: int) -> list[Example]:
    """Return each example's prompt with the answer of one before it. KTO estimates its KL term on these."""
    starts = [1 + int(np.argmax(example.labels[1:] != IGNORED)) for example in examples]
    partners = _partners([example.ids[:start].tobytes() for example, start in zip(examples, starts, strict=True)])
    sequences = []
    for example, start, partner in zip(examples, starts, partners, strict=True):
        other = examples[partner]
        answer = slice(starts[partner], None)
        ids = np.concatenate([example.ids[:start], other.ids[answer]])
        labels = np.concatenate([np.full(start, IGNORED, np.int32), other.labels[answer]])
        sequences.append(Example(ids[:seq_len], labels[:seq_len]))
    return sequences
