"""Compiles each new grammar in the router, so that no worker hears of a bad one."""

import asyncio
import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from common.grammar.matchers import Matcher, Matchers, TooComplexError
from kvrelay import InvalidRequestError
from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.inference_pb2 import StructuredOutputs
from router_svc.preprocess.chat.prompt import ReplyFormat
from router_svc.preprocess.grammars import write_grammar
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.tenant_limits import TenantSemaphore

_CACHED_VERDICTS = 4096
_PROBLEM_CHARACTERS = 2000
# Trying one of a schema's patterns takes a process. Those beyond this many are not enforced.
_MAX_PATTERNS = 256
# Limited so that one tenant's slow grammars neither take every core nor hold up another's.
_TRIALS_PER_TENANT = 2


class GrammarTrials:
    def __init__(self, model: ServedModel) -> None:
        self._vocabulary, self._matchers = model.vocabulary, Matchers(model.files, model.vocab_size)
        weakref.finalize(self, self._matchers.close)  # an update may bring another tokenizer
        # For each recent grammar, why it was refused, or "" if it compiled.
        self._problems: OrderedDict[tuple[str, str, bytes], str] = OrderedDict()
        self._slots = TenantSemaphore(_TRIALS_PER_TENANT)

    async def enforceable(
        self,
        grammar: Grammar,
        outputs: StructuredOutputs | None,
        reply_format: ReplyFormat,
        tenant: str,
    ) -> Grammar:
        """Returns a grammar that compiles, or raises InvalidRequestError.

        In a schema that is not strict, the patterns that do not compile are left out.
        """
        if not await self._problem(grammar, tenant):
            return grammar
        # Writing the grammar once lists its patterns, each as a grammar to be tried alone.
        kept: dict[str, bool] = {}
        await self._write(outputs, reply_format, lambda lark: kept.setdefault(lark, False))
        for lark in list(kept)[:_MAX_PATTERNS]:
            kept[lark] = not await self._problem(Grammar(lark=lark, field=grammar.field), tenant)
        grammar = await self._write(outputs, reply_format, kept.__getitem__) or grammar
        if not await self._problem(grammar, tenant):
            return grammar
        # If the request has tools too, they may be what is at fault, and the refusal should say so.
        if grammar.field != "tools" and reply_format.calls:
            only_calls = replace(reply_format, use=replace(reply_format.use, is_required=True))
            alone = await self._write(None, only_calls, kept.__getitem__)
            if alone and await self._problem(alone, tenant):
                grammar = alone
        raise InvalidRequestError(await self._problem(grammar, tenant), grammar.field)

    async def _write(
        self,
        outputs: StructuredOutputs | None,
        reply_format: ReplyFormat,
        keeps: Callable[[str], bool],
    ) -> Grammar | None:
        added_token = self._vocabulary.added_token
        return await asyncio.to_thread(write_grammar, outputs, reply_format, added_token, keeps)

    async def _problem(self, grammar: Grammar, tenant: str) -> str:
        # Verdicts are kept by tenant, or the time taken would tell one what schemas another uses.
        key = tenant, grammar.field, hashlib.sha256(grammar.lark.encode()).digest()
        if key not in self._problems:
            async with self._slots.of(tenant):
                if key not in self._problems:
                    self._problems[key] = await self._try(grammar)
        self._problems.move_to_end(key)
        if len(self._problems) > _CACHED_VERDICTS:
            self._problems.popitem(last=False)
        return self._problems[key]

    async def _try(self, grammar: Grammar) -> str:
        try:
            with closing(Matcher(self._matchers, grammar, (), ())) as matcher:
                await asyncio.wrap_future(matcher.ready)
        except TooComplexError:
            # Another router might manage it. Dropping patterns here would make replies differ.
            raise
        except InvalidRequestError as error:
            return str(error)[:_PROBLEM_CHARACTERS]
        return ""
