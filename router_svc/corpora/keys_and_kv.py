"""The served model's part in a corpus: passages' pooled keys and KV, and a query's keys."""

import asyncio
from collections.abc import Sequence

import kvrelay
from common.corpora.passages import passage_salt
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.encoder_pb2 import EncodedPassage
from kvrelay.v1.store_pb2 import Handoff
from router_svc.cluster.member import Member
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.preparation import Batch, prepared
from router_svc.dispatch.encoding import EncodingTarget
from router_svc.preprocess.caller import Caller

# Batches are small, since a prompt may have to wait behind them. Two at a time keep a worker busy.
_BATCH_CHUNKS, _BATCHES_PER_WORKER = 16, 2


class EncodingWork:
    """Runs passages through the model for their keys. Their KV is large, and is kept if asked."""

    def __init__(
        self, corpora: Corpora, caller: Caller, target: EncodingTarget, head: list[int], kind: str
    ) -> None:
        self._corpora, self._caller, self.target, self._head = corpora, caller, target, head
        encoder = corpora.encoder
        name = f"{target.fingerprint} {target.key_space} {encoder.chunk_tokens} {head}"
        self.space, self._keys = (
            pb.Space(kind=own, name=name, key_space=target.key_space) for own in (kind, "keys")
        )
        self.batches_at_once = _BATCHES_PER_WORKER * encoder.worker_count(target.fingerprint) or 1

    @classmethod
    async def choose(cls, corpora: Corpora, caller: Caller, kind: str) -> "EncodingWork":
        """`kind` is "keys" or "kv". If the model cannot give that, `obstacle` says why."""
        target = await corpora.encoder.choose_target()
        return cls(corpora, caller, target, await corpora.passages.head(), kind)

    @property
    def obstacle(self) -> str:
        if self._corpora.obstacle:
            return self._corpora.obstacle
        if self.space.kind == "kv" and not self._corpora.model.has_rope:
            return "this model has no rotary positions"
        return "" if self.target.key_space else self.target.obstacle or "no worker can encode"

    def batches(self, passages: Batch) -> list[Batch]:
        corpora, batches, chunks = self._corpora, list[list[pb.PendingPassage]](), 0
        for passage in passages:
            own = -(-len(corpora.passages.tokens(passage.text)) // corpora.encoder.chunk_tokens)
            if not batches or chunks + own > _BATCH_CHUNKS:
                batches.append([])
                chunks = 0
            batches[-1].append(passage)
            chunks += own
        return [*batches]

    async def compute(self, batch: Batch, owner: Member) -> list[pb.ShelfKeepRequest]:
        pairs = list(zip(batch, await self.encode(batch, owner), strict=True))
        keys = [prepared(passage, encoded.keys.data) for passage, encoded in pairs]
        requests = [pb.ShelfKeepRequest(space=self._keys, passages=keys)]
        if self.space.kind == "kv":
            pushed = [prepared(passage) for passage, encoded in pairs if not encoded.fallback]
            requests.append(pb.ShelfKeepRequest(space=self.space, passages=pushed))
        return requests

    async def encode(self, batch: Batch, owner: Member) -> Sequence[EncodedPassage]:
        corpora, caller = self._corpora, self._caller
        handoff = Handoff(
            system_fingerprint=self.target.fingerprint,
            salt=passage_salt(caller.tenant.salted(b"")),
            store_address=owner.address if self.space.kind == "kv" else "",
        )
        tokens = await asyncio.to_thread(list, (corpora.passages.tokens(own.text) for own in batch))
        trace = corpora.new_trace("to prepare a corpus")
        encoded = await corpora.encoder.encode(self._head, tokens, handoff, trace, caller)
        for cause in {passage.fallback for passage in encoded} - {""}:
            trace.fall_back(cause)
        for passage, own in zip(batch, encoded, strict=True):
            if own.problem:
                name = passage.document[:256]
                raise kvrelay.ServerError(f"{name!r} could not be encoded: {own.problem}")
        return encoded

    async def describe_query(self, selection: pb.ShelfSelectRequest, salt: bytes) -> None:
        corpora = self._corpora
        tokens = await corpora.model.vocabulary.encode(selection.options.query, from_template=True)
        (encoded,) = await corpora.encoder.encode(
            self._head,
            [tokens[-corpora.passages.max_tokens :]],
            Handoff(system_fingerprint=self.target.fingerprint, salt=salt),
            corpora.new_trace(f"to search {selection.corpus.name}"),
            self._caller,
        )
        if encoded.problem:
            raise kvrelay.ServerError(f"the question could not be encoded: {encoded.problem}")
        selection.keys.CopyFrom(encoded.keys)
        selection.key_space = self.target.key_space
