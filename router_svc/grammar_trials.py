"""Tries each new grammar here, so that a bad one is refused before any worker hears of it."""

import asyncio
import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from common.grammar.matchers import Matcher, Matchers, TooComplexError
from kvrelay import InvalidRequestError
from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.inference_pb2 import StructuredOutputs
from router_svc.chat.prompt import Dialect
from router_svc.grammars import write_grammar
from router_svc.served_model import ServedModel

_REMEMBERED = 4096
_PROBLEM_CHARACTERS = 2000
# Each takes a process to try. Any more are let pass untried.
_MOST_PATTERNS = 256
# For each tenant, so that one's slow grammars neither take every core nor hold up another's.
_AT_ONCE = 2


class GrammarTrials:
    def __init__(self, model: ServedModel) -> None:
        self._vocabulary, self._matchers = model.vocabulary, Matchers(model.files, model.vocab_size)
        # Why each was refused, or "" if it passed.
        self._problems: OrderedDict[tuple[str, str, bytes], str] = OrderedDict()
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))

    async def enforceable(
        self, grammar: Grammar, form: StructuredOutputs | None, dialect: Dialect, tenant: str
    ) -> Grammar:
        """The grammar, less any patterns of schemas that are not strict that make it fail."""
        if not await self._problem(grammar, tenant):
            return grammar
        kept: dict[str, bool] = {}
        await self._write(form, dialect, lambda lark: kept.setdefault(lark, False))
        for lark in list(kept)[:_MOST_PATTERNS]:
            kept[lark] = not await self._problem(Grammar(lark=lark, field=grammar.field), tenant)
        grammar = await self._write(form, dialect, kept.__getitem__) or grammar
        if not await self._problem(grammar, tenant):
            return grammar
        if grammar.field != "tools" and dialect.calls:  # it has tools too, which may be at fault
            only_calls = replace(dialect, use=replace(dialect.use, is_required=True))
            alone = await self._write(None, only_calls, kept.__getitem__)
            if alone and await self._problem(alone, tenant):
                grammar = alone
        raise InvalidRequestError(await self._problem(grammar, tenant), grammar.field)

    async def _write(
        self, form: StructuredOutputs | None, dialect: Dialect, keeps: Callable[[str], bool]
    ) -> Grammar | None:
        added_token = self._vocabulary.added_token
        return await asyncio.to_thread(write_grammar, form, dialect, added_token, keeps)

    async def _problem(self, grammar: Grammar, tenant: str) -> str:
        # By tenant, or the time taken would tell one what schemas another uses.
        key = tenant, grammar.field, hashlib.sha256(grammar.lark.encode()).digest()
        if key not in self._problems:
            async with self._turns[tenant]:
                if key not in self._problems:
                    self._problems[key] = await self._try(grammar)
        self._problems.move_to_end(key)
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        return self._problems[key]

    async def _try(self, grammar: Grammar) -> str:
        try:
            with closing(Matcher(self._matchers, grammar, (), ())) as matcher:
                await asyncio.wrap_future(matcher.ready)
        except TooComplexError:
            raise  # another router might manage it, so it must not decide what a reply is held to
        except InvalidRequestError as error:
            return str(error)[:_PROBLEM_CHARACTERS]
        return ""
