"""Turns a client's token ids back into text."""

from functools import partial

from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.checks import check_ids, refuse_unknown_fields, require
from router_svc.preprocess.prompts import MAX_COUNTED_TOKENS
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.threads import offload_if_large

# A token takes about as long to decode as this many bytes of a request take to read.
_BYTES_PER_TOKEN = 16
_MAX_TEXT_BYTES = 24 << 20  # so that the answer fits in a gRPC message


async def detokenize(wire: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeResponse:
    refuse_unknown_fields(wire, nested=False)
    # Tokenize's last segment may take it past its limit, and what it gives must be taken back.
    count, most = len(wire.token_ids), 2 * max(model.context, MAX_COUNTED_TOKENS)
    require(count <= most, "token_ids", f"may have at most {most:,} entries")
    return await offload_if_large(count * _BYTES_PER_TOKEN, partial(_detokenize, wire, model))


def _detokenize(wire: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeResponse:
    tokens, vocabulary = list(wire.token_ids), model.vocabulary
    check_ids(tokens, "token_ids", model.vocab_size)
    size = sum(map(len, map(vocabulary.token_bytes, tokens)))
    rule = f"may spell at most {_MAX_TEXT_BYTES >> 20} MiB of text"
    require(size <= _MAX_TEXT_BYTES, "token_ids", rule)
    token_strs = vocabulary.token_strs(tokens) if wire.return_token_strs else ()
    return pb.DetokenizeResponse(text=vocabulary.decode(tokens), token_strs=token_strs)
