"""A receipt's JSON form, and which receipts can be replayed."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from kvrelay._errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

RECEIPT_VERSION = 1


def receipt_to_json(receipt: pb.Receipt) -> dict[str, Any]:
    """Each float is written with the digits that give it back exactly, and the seed as text."""
    written: dict[str, Any] = MessageToDict(receipt, preserving_proto_field_name=True)
    return written | {"reproducible": receipt.reproducible}


def receipt_from_json(written: object) -> pb.Receipt:
    if not isinstance(written, Mapping):
        raise InvalidRequestError("a receipt must be an object", "receipt")
    check_version(written.get("version"))
    try:
        return ParseDict(dict(written), pb.Receipt())
    except (ParseError, TypeError, ValueError) as error:
        problem = str(error).splitlines()[0][:300]
        raise InvalidRequestError(f"the receipt is damaged: {problem}", "receipt") from None


def check_version(version: object) -> None:
    if version != RECEIPT_VERSION:
        found = f"is of version {str(version)[:20]}" if version else "has no version"
        problem = f"the receipt {found}; this kvrelay reads version {RECEIPT_VERSION}"
        raise InvalidRequestError(problem, "receipt")


def choices_of(receipt: pb.Receipt) -> list[pb.ReceiptChoice]:
    first = pb.ReceiptChoice(token_ids=receipt.token_ids, raw_logprobs=receipt.raw_logprobs)
    return [first, *receipt.other_choices]
