"""The router's part in `mode: reuse`: whether it can be served, and what workers are told."""

from common.corpora.passages import passage_salt, plan_reuse
from kvrelay.v1.inference_pb2 import CorpusOptions
from kvrelay.v1.store_pb2 import Reuse
from router_svc.corpora.corpora import Corpora
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require

_DEFAULT_RECOMPUTE_TOKENS = 4


def check_reuse(corpora: Corpora, options: CorpusOptions) -> None:
    require(options.recompute_tokens >= 0, "corpus.recompute_tokens", "must not be negative")
    require(0 <= options.recompute_ratio <= 1, "corpus.recompute_ratio", "must be from 0 to 1")
    if options.mode == "recompute":
        return
    rule = f"cannot be reuse: {corpora.obstacle}; use recompute"
    require(not corpora.obstacle, "corpus.mode", rule)
    rule = "cannot be reuse: this model has no rotary positions; use recompute"
    require(corpora.model.has_rope, "corpus.mode", rule)
    # Every worker must be able to reuse passages, since any may have to take the reply over.
    for role in ("prefill", "decode"):
        for worker in corpora.encoder.members.ready(role):
            reason = worker.status.cannot_encode
            require(not reason, "corpus.mode", f"cannot be reuse: {reason}; use recompute")


async def plan(
    corpora: Corpora,
    options: CorpusOptions,
    prompt: list[int],
    spans: list[range],
    caller: Caller,
    store_address: str,
) -> Reuse | None:
    """Tells workers which blocks are of reused passages; None if no passage has any."""
    head, is_set = await corpora.passages.head(), options.HasField("recompute_tokens")
    recomputed = options.recompute_tokens if is_set else _DEFAULT_RECOMPUTE_TOKENS
    if not (reused := plan_reuse(prompt, spans, head, recomputed, options.recompute_ratio)):
        return None
    salt = passage_salt(caller.tenant.salted(b""))
    return Reuse(head=head, grafts=reused, salt=salt, store_address=store_address)
