"""The digest that names a text encoder's arithmetic, and so enters its fingerprint."""

import hashlib

from common.engine.ops.interface import Ops
from common.engine.runner.text_encoder import Text, TextEncoder
from common.engine.selftest.tiny_model import TOKENS, NoiseWeights
from common.model.encoders.families import read_backbone
from common.model.encoders.spec import Dense, EncoderSpec

_CONFIG = {
    "model_type": "bert",
    "vocab_size": 256,
    "hidden_size": 40,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 320,
}


def encoder_numerics(ops: Ops) -> str:
    """Runs a tiny embedding model and a tiny cross-encoder."""
    backbone, digest = read_backbone(_CONFIG), hashlib.sha256(ops.backend.encode())
    head = Dense("pooler", 40, 40, "tanh"), Dense("classifier", 40, 1)
    for spec in (
        EncoderSpec(backbone, 320, ("mean",), normalize=True),
        EncoderSpec(backbone, 320, ("cls",), head),
    ):
        texts = [Text(TOKENS, 100), Text(TOKENS[:5], sigmoid=bool(spec.head))]
        encoder = TextEncoder(spec, lambda _: NoiseWeights(), ops)
        digest.update(encoder.encode_now(texts).tobytes())
    return digest.hexdigest()[:16]
