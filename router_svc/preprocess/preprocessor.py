"""The preprocess stage as a whole: from a client's request to one that is ready for workers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from common.kv.tiles import Tile
from kvrelay.v1 import inference_pb2 as pb
from router_svc.cluster.adapters import Adapter, Adapters
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require
from router_svc.preprocess.grammar_trials import GrammarTrials
from router_svc.preprocess.prompts import read_prompt
from router_svc.preprocess.request import ResolvedRequest, ResolvedScoreRequest
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.validation import resolve, resolve_score

# The hook by which corpora put passages into a prompt. Any other request comes back as it is.
ExpandPrompt = Callable[[pb.GenerateRequest, ResolvedRequest, Caller], Awaitable[ResolvedRequest]]
# Is told how many bytes a request has grown by, as soon as its images have become pixels.
OnGrowth = Callable[[int], None]


class Preprocessor:
    def __init__(
        self,
        model: ServedModel,
        adapters: Adapters,
        grammar_trials: GrammarTrials,
        expand_prompt: ExpandPrompt,
    ) -> None:
        self._model, self._adapters, self._expand_prompt = model, adapters, expand_prompt
        self._grammar_trials = grammar_trials

    async def for_generation(
        self,
        wire: pb.GenerateRequest,
        caller: Caller,
        on_growth: OnGrowth,
        options_from: ResolvedRequest | None,
    ) -> ResolvedRequest:
        request = await self.validate(wire, caller, on_growth, options_from)
        request = replace(request, salt=caller.tenant.salted(request.salt))
        request = await self._expand_prompt(wire, request, caller)
        self._adapters.count_request(request.adapter)
        if fingerprint := self._model.resumed_on(wire.resume.system_fingerprint)[0]:
            return replace(request, fingerprint=fingerprint)
        return request

    async def validate(
        self,
        wire: pb.GenerateRequest,
        caller: Caller,
        on_growth: OnGrowth,
        options_from: ResolvedRequest | None,
    ) -> ResolvedRequest:
        """The part of `for_generation` that asks nothing of the cluster."""
        # The prompts of a list all get one version of their adapter.
        adapter = options_from.adapter if options_from else await self._adapter_of(wire)
        request = replace(await resolve(wire, self._model, options_from), adapter=adapter)
        on_growth(_pixel_bytes(request.tiles))
        return request if options_from else await self._with_tried_grammar(wire, request, caller)

    async def _with_tried_grammar(
        self, wire: pb.GenerateRequest | pb.ScoreRequest, request: ResolvedRequest, caller: Caller
    ) -> ResolvedRequest:
        if not request.grammar:
            return request
        outputs = wire.structured_outputs if wire.HasField("structured_outputs") else None
        grammar = await self._grammar_trials.enforceable(
            request.grammar, outputs, request.reply_format, caller.tenant.name
        )
        return replace(request, grammar=grammar)

    async def for_scoring(
        self, wire: pb.ScoreRequest, caller: Caller, on_growth: OnGrowth
    ) -> ResolvedScoreRequest:
        adapter = await self.choose_adapter(wire.model, wire.system_fingerprint)
        request = await resolve_score(wire, self._model)
        on_growth(_pixel_bytes(request.tiles))
        if reply_to := request.reply_to:
            request = replace(
                request, reply_to=await self._with_tried_grammar(wire, reply_to, caller)
            )
        self._adapters.count_request(adapter)
        return replace(request, salt=caller.tenant.salted(request.salt), adapter=adapter)

    async def choose_adapter(
        self, name: str, system_fingerprint: str, field: str = "system_fingerprint"
    ) -> Adapter | None:
        """None for the model itself. Refuses a name that is neither its own nor an adapter's.

        With a fingerprint, which came in `field`, it is the version of the adapter that that names.
        """
        fingerprint, tag = self._model.resumed_on(system_fingerprint)
        if tag and not name:
            name = await self._adapters.name_of(tag)
        is_own = not name or name in self._model.names
        if not (adapter := None if is_own else await self._adapters.find(name, tag)):
            self._model.check_name(name)
        is_same = not fingerprint or bool(tag) == bool(adapter)
        require(is_same, field, "is of a reply that began with another `model`")
        return adapter

    async def _adapter_of(self, wire: pb.GenerateRequest) -> Adapter | None:
        """A resumed reply gets the version that it began on."""
        if began_on := wire.resume.system_fingerprint:
            return await self.choose_adapter(wire.model, began_on, "resume")
        return await self.choose_adapter(wire.model, wire.system_fingerprint)

    async def tokenize(self, wire: pb.TokenizeRequest) -> list[int]:
        await self.choose_adapter(wire.model, wire.system_fingerprint)
        return (await read_prompt(wire, self._model)).tokens


def _pixel_bytes(tiles: Sequence[Tile]) -> int:
    return sum(len(tile.pixels) for tile in tiles)
