"""A model as data: a list of layer specs, and what comes before and after the layers."""

from dataclasses import dataclass
from typing import Literal

from common.machine.errors import StartupError
from common.model.weight_names import LLAMA_NAMES, WeightNames

Activation = Literal["swiglu", "gelu", "gelu_erf"]  # "gelu" is the tanh approximation


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_max_position_embeddings: int
    attention_factor: float  # multiplies the cosines and sines
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class DividedScaling:
    """How a GGUF file has Llama 3's scaling, or a linear one."""

    divisors: tuple[float, ...]  # one for each frequency


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Llama3Scaling | YarnScaling | DividedScaling | None = None


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centred: bool = False  # a layer norm with a bias, in place of an RMS norm


@dataclass(frozen=True)
class AttentionSpec:
    """Multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int = 0  # how many of the latest keys a query sees; 0 for all
    scale: float | None = None  # None for 1 / sqrt(head_dim)
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # an RMS norm over each query and key head, before rope
    partial_rope: int = 0  # if rope leaves some of a head's dimensions alone, how many it rotates

    @property
    def rope_dim(self) -> int:
        """How many of a head's dimensions, from the first, are rotated."""
        return self.partial_rope or self.head_dim


@dataclass(frozen=True)
class LatentAttentionSpec:
    """DeepSeek's MLA. All heads attend to one vector a token: its rotated part, then its latent."""

    heads: int
    rank: int  # the latent's width
    rope_dim: int
    key_dim: int  # the width of the part of a key that is not rotated
    value_dim: int
    query_rank: int  # 0 if queries are not compressed
    interleaved: bool  # the checkpoint's rope pairs neighbouring dimensions, not halves
    rope: Rope | None
    scale: float | None = None  # None for 1 / sqrt(head_dim)

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_dim(self) -> int:
        return self.rope_dim + self.rank


@dataclass(frozen=True)
class MlpSpec:
    """SwiGLU has three matrices and no bias. A GELU has two matrices, each with a bias."""

    size: int
    activation: Activation = "swiglu"


@dataclass(frozen=True)
class Routing:
    """How a token's experts are chosen and weighted. A tie goes to the lower expert."""

    per_token: int
    normalize: bool = True  # the chosen experts' weights add up to 1
    scale: float = 1.0
    sigmoid: bool = False  # scores are sigmoids, with a learned bias for choosing; else a softmax
    groups: int = 1
    groups_per_token: int = 1  # groups are ranked by their best score, or best two with sigmoids


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    size: int  # of each expert's MLP
    routing: Routing
    shared_size: int = 0  # of one more MLP, which every token goes through


MixerSpec = AttentionSpec | LatentAttentionSpec
FeedForwardSpec = MlpSpec | ExpertsSpec


@dataclass(frozen=True)
class LayerSpec:
    """The mixer looks at other tokens, and the feed-forward at one. Each has a norm before it."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norm: NormSpec
    residual_scale: float = 1.0  # multiplies what each of the two adds to the residual
    parallel: bool = False  # the feed-forward reads the layer's input, not the mixer's result


@dataclass(frozen=True)
class Vision:
    """An encoder reads a square tile as patches, and makes a token of each `shuffle` squared."""

    encoder: "ModelSpec"  # its embedding reads a patch, and its head makes the decoder's rows
    tile_size: int
    patch_size: int
    shuffle: int
    image_token: int

    @property
    def tokens(self) -> int:
        """How many tokens stand for one tile."""
        return self.encoder.context // self.shuffle**2


@dataclass(frozen=True)
class Declared:
    """What config.json declares, even if no layer uses it. Only identity.py reads these."""

    mlp_size: int = 0
    experts: ExpertsSpec | None = None
    dense_layers: tuple[int, ...] = ()
    windows: bool = False


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_embeddings: bool = False
    names: WeightNames = LLAMA_NAMES
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    float32_inputs: bool = False  # the native ops do not round activations and queries to bf16
    vision: Vision | None = None
    declared: Declared = Declared()

    @property
    def mixers(self) -> list[MixerSpec]:
        """Each different mixer once, in the order of the layers."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers))

    @property
    def feed_forwards(self) -> list[FeedForwardSpec]:
        """Each different feed-forward once, in the order of the layers."""
        return list(dict.fromkeys(layer.feed_forward for layer in self.layers))

    def context_within(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context:
            raise StartupError(
                f"--max-model-len {max_model_len:,} exceeds this model's context of "
                f"{self.context:,}"
            )
        return max_model_len or self.context
