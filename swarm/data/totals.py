"""What a corpus, or a sample of it, comes to once it is tokenized."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from swarm.data.rows import Row
from swarm.data.tokenization import Encoded

_COLUMNS_NAMED = 12
MAX_KINDS_OF_WARNING = 48  # Rows may have any number of different columns and fields.


def ignored_column_warning(name: str) -> str:
    return f"column {name[:60]!r} is ignored"


def all_warnings(counted: "Encoded | Totals") -> Counter[str]:
    """Return the warnings, and then one for each of the first ignored columns."""
    warnings = Counter(counted.warnings)
    for name, rows in sorted(counted.ignored_columns.items())[:_COLUMNS_NAMED]:
        warnings[ignored_column_warning(name)] = rows
    if len(counted.ignored_columns) > _COLUMNS_NAMED:
        warnings["further columns are ignored too"] = max(
            rows for _, rows in sorted(counted.ignored_columns.items())[_COLUMNS_NAMED:]
        )
    return warnings


@dataclass
class Totals:
    is_whole: bool = False  # Otherwise these are the totals of a sample.
    weight: int = 0
    rows: int = 0
    sequences: int = 0  # These are examples, so a pair counts as one.
    tokens: int = 0
    targets: int = 0
    prompts: int = 0  # These sequences have no targets until the model completes them.
    longest: int = 0  # The tokens of the longest row, before it was truncated.
    leftover: int = 0  # The tokens of text that did not fill a window's last sequence.
    desirable: int = 0  # This many of KTO's sequences are labelled good.
    # The rest count rows.
    chats: int = 0
    truncated: int = 0
    skipped: int = 0
    bad: list[str] = field(default_factory=list)
    warnings: Counter[str] = field(default_factory=Counter)
    ignored_columns: Counter[str] = field(default_factory=Counter)

    def add(self, rows: Sequence[Row], encoded: Encoded) -> None:
        self.weight += sum(row.weight for row in rows)
        self.rows += len(rows)
        self.sequences += len(encoded.examples)
        self.tokens += sum(example.tokens for example in encoded.examples)
        self.targets += sum(each.targets for example in encoded.examples for each in example.sequences)
        self.prompts += sum(example.prompt_row is not None for example in encoded.examples)
        self.longest = max(self.longest, encoded.longest)
        self.leftover += len(encoded.leftover.ids) if encoded.leftover else 0
        self.desirable += encoded.desirable
        self.chats += encoded.chats
        self.truncated += encoded.truncated
        self.skipped += encoded.without_targets
        self.bad += encoded.bad
        self.warnings += encoded.warnings
        self.ignored_columns += encoded.ignored_columns


def why_no_targets(encoded: Encoded, seq_len: int) -> str:
    if encoded.longest > seq_len and not encoded.truncated:
        return f"every prompt has more than the {seq_len} tokens that data.seq_len leaves beside a completion"
    if encoded.leftover:
        return f"the text's {len(encoded.leftover.ids)} tokens do not fill one sequence of {seq_len} (data.seq_len)"
    if encoded.truncated:
        return f"no target tokens within the first {seq_len} of any row (data.seq_len)"
    if encoded.examples or encoded.without_targets:
        return "no target tokens: every row is marked as not for training, or no conversation has an assistant's turn"
    return "no target tokens: the files hold no rows"
