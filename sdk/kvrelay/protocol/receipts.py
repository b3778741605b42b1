"""The JSON forms of a receipt, and of what its replay found."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from kvrelay._errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

RECEIPT_VERSION = 1


def receipt_to_json(receipt: pb.Receipt) -> dict[str, Any]:
    """Protobuf's JSON, in which the seed is text, so that no reader rounds it."""
    rest = pb.Receipt()
    rest.CopyFrom(receipt)
    # MessageToDict takes microseconds for each number, which would hold up a router's streams.
    for name in ("prompt_token_ids", "token_ids", "raw_logprobs", "other_choices"):
        rest.ClearField(name)
    first, *others = (
        {"token_ids": list(choice.token_ids), "raw_logprobs": list(choice.raw_logprobs)}
        for choice in choices_of(receipt)
    )
    return {
        **MessageToDict(rest, preserving_proto_field_name=True),
        "reproducible": receipt.reproducible,
        "prompt_token_ids": list(receipt.prompt_token_ids),
        **first,
        **({"other_choices": others} if others else {}),
    }


def receipt_from_json(written: object) -> pb.Receipt:
    if not isinstance(written, Mapping):
        raise InvalidRequestError("a receipt must be an object", "receipt")
    check_version(written.get("version"))
    try:
        return ParseDict(dict(written), pb.Receipt())
    # protobuf raises SystemError at a key that has a lone surrogate.
    except (ParseError, TypeError, ValueError, SystemError) as error:
        problem = str(error).splitlines()[0][:300]
        raise InvalidRequestError(f"the receipt is damaged: {problem}", "receipt") from None


def check_version(version: object) -> None:
    if version != RECEIPT_VERSION:
        found = f"is of version {repr(version)[:20]}" if version else "has no version"
        problem = f"the receipt {found}; this kvrelay reads version {RECEIPT_VERSION}"
        raise InvalidRequestError(problem, "receipt")


def choices_of(receipt: pb.Receipt) -> list[pb.ReceiptChoice]:
    first = pb.ReceiptChoice(token_ids=receipt.token_ids, raw_logprobs=receipt.raw_logprobs)
    return [first, *receipt.other_choices]


def verification_to_json(
    requests: Sequence[pb.VerifyRequest], responses: Sequence[pb.VerifyResponse]
) -> dict[str, Any]:
    """Of one saved reply. `responses` answer its `requests`, up to the first that differs."""
    last, difference = responses[-1], None
    if not last.reproduced:
        found, request = last.difference, requests[len(responses) - 1]
        prompt = len(responses) - 1
        difference = {
            "kind": found.kind,
            "choice": prompt * request.receipt.request.sampling.n + found.choice,
            "position": found.position if found.HasField("position") else None,
            "detail": found.detail,
        }
    return {
        "reproduced": last.reproduced,
        "difference": difference,
        "tokens": sum(response.usage.completion_tokens for response in responses),
        "compared_text": all(request.shown for request in requests),
        "model": last.model,
        "system_fingerprint": last.system_fingerprint,
        "worker": last.trace.prefill_worker or last.trace.decode_worker or None,
        "same_worker": any(response.same_worker for response in responses),
    }
