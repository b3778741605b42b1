"""Writes a finished reply's receipt."""

from collections.abc import Iterable, Sequence

from kvrelay.protocol.receipts import RECEIPT_VERSION
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.request import ResolvedRequest


def write_receipt(
    request: ResolvedRequest,
    resolved: pb.Resolved,
    choices: Sequence[pb.ReceiptChoice],
    traces: Iterable[pb.Trace],
) -> pb.Receipt:
    workers = {own for trace in traces for own in (trace.prefill_worker, trace.decode_worker)}
    receipt = pb.Receipt(
        version=RECEIPT_VERSION,
        system_fingerprint=resolved.system_fingerprint,
        model=resolved.model,
        reproducible=resolved.reproducible,
        approximate=resolved.approximate,
        request=request.for_receipt,
        template_time=resolved.template_time,
        sources=resolved.sources,
        prompt_token_ids=request.prompt,
        token_ids=choices[0].token_ids,
        raw_logprobs=choices[0].raw_logprobs,
        other_choices=choices[1:],
        workers=sorted(workers - {""}),
    )
    receipt.request.sampling.CopyFrom(resolved.sampling)
    receipt.request.sampling.MergeFromString(request.logit_bias)
    return receipt
