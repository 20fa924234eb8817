"""Compiles grammars with llguidance, and gives the engine their masks."""

import asyncio
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from swarm.client.generation.requests import Constraint
from swarm.errors import BadCall
from swarm.web.chat.grammar import GrammarWriter
from swarm.web.chat.parser import ReplyRules
from swarm.web.chat.prepare import PreparedChat
from swarm.web.chat.requests import BadField, OutputFormat
from swarm.web.chat.schema_limits import COMPILER_STACK_BYTES, check_schema

# The library's own limits on work, for compiling and for each token. An object can have 1,000 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=5000, verbose_errors=False)
_POSITION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_QUOTED_GRAMMAR = re.compile(r"\n\s*\d+ \| |\n<state>|\n<non-verbose")
_THREADS = 2
# An owner compiles one grammar at a time, and so never takes all the threads.
_OWNERS_TURNS: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
_COMPILERS: WeakValueDictionary[tuple[Any, ...], "GrammarCompiler"] = WeakValueDictionary()


@functools.cache
def compiler_threads() -> ThreadPoolExecutor:
    """The threads that compile. They have deep stacks, and a slow grammar holds up no request without one."""
    threads = ThreadPoolExecutor(_THREADS, "grammar")
    all_started = threading.Barrier(_THREADS + 1)
    usual_size = threading.stack_size(COMPILER_STACK_BYTES)
    try:
        for _ in range(_THREADS):
            threads.submit(all_started.wait)
    finally:
        threading.stack_size(usual_size)
    all_started.wait()
    return threads


def _cause(matcher: LLMatcher) -> str:
    """Return the library's error without its excerpt of the grammar, which the user did not write."""
    message = _QUOTED_GRAMMAR.split(_POSITION.sub("", matcher.get_error()))[0]
    message = re.sub(r"\. Enable 'coerce_one_of'.*", " unless their branches exclude each other; use anyOf", message)
    if message == "NoExtensionBias":
        return "no text fits it"
    return " ".join(message.split())[:500]


class GrammarConstraint:
    """One completion's place in its grammar."""

    def __init__(self, matcher: LLMatcher, words: int) -> None:
        self._matcher = matcher
        self._words = words

    def masks(self, accepted: Sequence[int], draft: Sequence[int]) -> np.ndarray:
        matcher = self._matcher
        matcher.consume_tokens(list(accepted))
        masks = np.empty((len(draft) + 1, self._words), np.int32)
        self._fill(matcher, masks[0])
        if matcher.is_error():
            raise BadCall(f"the reply cannot follow its grammar any further: {_cause(matcher)}")
        rows = 1
        for token in draft:
            if not masks[rows - 1, token // 32] >> (token % 32) & 1 or matcher.is_stopped():
                break
            if rows == 1:  # A copy follows the draft, since an error on the way could not be rolled back.
                matcher = matcher.deep_copy()
            matcher.consume_token(token)
            self._fill(matcher, masks[rows])
            if matcher.is_error():
                break
            rows += 1
        return masks[:rows]

    def _fill(self, matcher: LLMatcher, mask: np.ndarray) -> None:
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)


class GrammarCompiler:
    """Compiles grammars for one tokenizer. Compiling and computing masks release the GIL."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: Collection[int]) -> None:
        """Each of `end_tokens` must end a completion. This holds the GIL for about a second: do it while loading."""
        self._words = -(-vocabulary_size // 32)
        self._tokenizer: LLTokenizer | None = None
        self._problem = "the model has no token that ends a reply"
        self._control_tokens: dict[str, int] = {}
        if not end_tokens:
            return
        try:
            self._tokenizer = LLTokenizer(tokenizer.backend_tokenizer.to_str(), vocabulary_size, sorted(end_tokens))
        except (ValueError, AttributeError) as error:
            self._problem = f"grammars do not work with this model's tokenizer: {error}"
            return
        added = tokenizer.get_added_vocab().items()
        self._control_tokens = {text: token for text, token in added if self._tokenizer.is_special_token(token)}

    async def constraint(self, asked: PreparedChat | OutputFormat, owner: str = "") -> Callable[[], Constraint]:
        """Return what makes the constraint of each completion of a chat that has a grammar, or of a plain one."""
        if isinstance(asked, OutputFormat):
            asked = PreparedChat("", False, ReplyRules(), asked)
        turn = _OWNERS_TURNS.setdefault(owner, asyncio.Lock())
        await turn.acquire()
        compiling = asyncio.wrap_future(compiler_threads().submit(self._compile, asked))
        compiling.add_done_callback(lambda _: turn.release())  # A thread works on when its request is cancelled.
        return await asyncio.shield(compiling)

    def _compile(self, chat: PreparedChat) -> Callable[[], Constraint]:
        param = chat.output.param if chat.output else "tools"
        if self._tokenizer is None:
            raise BadField(param, self._problem)
        schemas = dict(chat.rules.tools)
        try:
            for schema in schemas.values():
                check_schema(schema, "tools")
            return self._compile_with(chat.rules, chat.output, schemas, param)
        except BadField:
            if not schemas:
                raise
        # Find the tools at fault. One that is not strict was promised no more than well-formed arguments.
        only_calls = ReplyRules(chat.rules.format, "before_answer", must_call=True)
        for name, schema in chat.rules.tools.items():
            try:
                check_schema(schema, "tools")
                self._compile_with(only_calls, None, {name: schema}, "tools")
            except BadField as error:
                if name in chat.strict_tools:
                    raise BadField("tools", f"the parameters of {name}: {error.problem}") from None
                schemas[name] = {}
        return self._compile_with(chat.rules, chat.output, schemas, param)

    def _compile_with(
        self, rules: ReplyRules, output: OutputFormat | None, schemas: dict[str, dict[str, Any]], param: str
    ) -> Callable[[], Constraint]:
        assert self._tokenizer is not None
        grammar = GrammarWriter(self._control_tokens, param).write(rules, output, schemas)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only with the first mask.
        if matcher.is_error():
            raise BadField(param, _cause(matcher))
        return lambda: GrammarConstraint(matcher.deep_copy(), self._words)


def shared_compiler(tokenizer: Any, vocabulary_size: int, end_tokens: frozenset[int]) -> GrammarCompiler:
    """Most adapters bring a copy of their base model's tokenizer, and need no compiler of their own."""
    key = hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).digest(), vocabulary_size, end_tokens
    return _COMPILERS.get(key) or _COMPILERS.setdefault(key, GrammarCompiler(tokenizer, vocabulary_size, end_tokens))
