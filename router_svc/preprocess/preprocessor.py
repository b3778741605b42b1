"""The preprocess stage as a whole: from a client's request to one that is ready for workers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from common.kv.tiles import Tile
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.caller import Caller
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
    def __init__(self, model: ServedModel, expand_prompt: ExpandPrompt) -> None:
        self._model, self._expand_prompt = model, expand_prompt
        self._grammar_trials = GrammarTrials(model)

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
        if fingerprint := self._model.worker_fingerprint(wire.resume.system_fingerprint):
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
        request = await resolve(wire, self._model, options_from)
        on_growth(_pixel_bytes(request.tiles))
        if options_from or not request.grammar:
            return request
        outputs = wire.structured_outputs if wire.HasField("structured_outputs") else None
        grammar = await self._grammar_trials.enforceable(
            request.grammar, outputs, request.reply_format, caller.tenant.name
        )
        return replace(request, grammar=grammar)

    async def for_scoring(
        self, wire: pb.ScoreRequest, caller: Caller, on_growth: OnGrowth
    ) -> ResolvedScoreRequest:
        request = await resolve_score(wire, self._model)
        on_growth(_pixel_bytes(request.tiles))
        return replace(request, salt=caller.tenant.salted(request.salt))

    async def tokenize(self, wire: pb.TokenizeRequest) -> list[int]:
        return (await read_prompt(wire, self._model)).tokens


def _pixel_bytes(tiles: Sequence[Tile]) -> int:
    return sum(len(tile.pixels) for tile in tiles)
