"""What a run's data comes to, in the words that `swarm data` and `swarm train` share."""

from collections.abc import Iterator

from swarm.coordinator.training.run_tokenizer import RunTokenizer
from swarm.data.totals import MAX_KINDS_OF_WARNING, Totals, all_warnings
from swarm.model.meta_model import MetaModel
from swarm.model.training.new_tokens import saved_modules, token_modules
from swarm.settings import Objective, TrainSettings


def describe_totals(totals: Totals, scale: float, objective: Objective) -> str:
    unit = {"pairs": "pairs", "verdicts": f"answers ({totals.desirable:,} of them good)"}.get(objective.row_kind)
    text = f"{totals.rows:,} rows give {totals.sequences:,} {unit or 'sequences'} and {totals.tokens:,} tokens"
    text += ", as prompts to complete" if totals.prompts else f", of which {totals.targets:,} are targets"
    if totals.truncated:
        text += f"; {totals.truncated:,} rows are truncated to data.seq_len, the longest from {totals.longest:,} tokens"
    if totals.skipped and not totals.prompts:
        text += f"; {totals.skipped:,} rows have no target and are skipped"
    if totals.leftover:
        text += f"; {totals.leftover:,} more tokens of text do not fill a sequence"
    if not totals.is_whole:
        text = f"in a sample, {text}; the whole has about {totals.tokens * scale:,.0f} tokens"
    return text


def describe_warnings(totals: Totals) -> Iterator[str]:
    for warning, rows in all_warnings(totals).most_common(MAX_KINDS_OF_WARNING):
        yield f"{warning} ({rows:,} of {totals.rows:,} rows)"


def end_of_turn_warning(settings: TrainSettings, tokens: RunTokenizer, meta_model: MetaModel) -> str | None:
    """Say why a model that is trained on chats may not stop at the end of its turn, if there is a reason."""
    chat = tokens.chat
    if chat and chat.stop_text:
        return (
            f"the chat template ends a turn with {chat.stop_text!r}, which is not one token of the model's: an export "
            f"stops there only if it is given as a stop string; added_tokens makes it a token"
        )
    token = tokens.new_end_of_turn
    lora = settings.lora
    if not token or not chat or not lora or chat.end_of_turn_id in lora.trainable_tokens:
        return None
    if token_modules(meta_model)[1] in saved_modules(meta_model, lora):
        return None
    return (
        f"the chat template ends a turn with {token!r}, which the base model does not stop at and has probably never "
        f"learnt; LoRA leaves its untrained embedding as it is, unless lora.trainable_tokens lists it"
    )
