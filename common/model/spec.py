"""A model as data: a list of layer specs, and what comes before and after the layers."""

import math
from dataclasses import dataclass
from typing import Literal

from common.machine.errors import StartupError
from common.model.weight_names import LLAMA_NAMES, WeightNames

# "gelu" and "geglu" use the tanh approximation.
Activation = Literal["swiglu", "geglu", "clamped_swiglu", "gelu", "gelu_erf", "relu2"]
GATED = ("swiglu", "geglu", "clamped_swiglu")  # these multiply two products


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
class LinearScaling:
    factor: float
    share: float = 1.0  # of the frequencies, from the highest. The others are zero


@dataclass(frozen=True)
class LongScaling:
    """Phi's longrope. `with_context` chooses between its two sets of divisors."""

    divisors: tuple[float, ...]
    short_divisors: tuple[float, ...]
    original_max_position_embeddings: int  # the longest context for the short ones
    attention_factor: float


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Llama3Scaling | YarnScaling | DividedScaling | LinearScaling | LongScaling | None = (
        None
    )


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centred: bool = False  # a layer norm with a bias, in place of an RMS norm
    plus_one: bool = False  # the checkpoint stores each gain less one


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
    qk_norm_across_heads: bool = False  # `qk_norm` is over all the queries, and all the keys
    value_norm: bool = False  # an RMS norm without a gain over each value head
    keys_as_values: bool = False  # the keys' matrix makes the values too
    kv_of: int | None = None  # the earlier layer whose KV it reads, if it keeps none of its own
    sinks: bool = False  # each head has a learned score for a key that has no value
    gated: bool = False  # the queries' matrix also makes a sigmoid gate for the result
    query_scaling: QueryScaling | None = None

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
class RecurrenceSpec:
    """Linear attention: each head's state is a matrix from keys to values, which decays."""

    heads: int
    key_heads: int  # each has a query and a key, for an equal share of the heads
    key_dim: int
    value_dim: int
    taps: int  # of the convolution over queries, keys and values

    @property
    def width(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.width


@dataclass(frozen=True)
class GatedDeltaSpec(RecurrenceSpec):
    """The gated delta rule, which writes only what the state does not yet recall."""


@dataclass(frozen=True)
class Mamba2Spec(RecurrenceSpec):
    """Mamba's C, B and x are the queries, keys and values, and its groups are the key heads."""

    bias: bool = False
    convolution_bias: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class ShortConvolutionSpec:
    """LFM2's gated convolution over the last few tokens."""

    channels: int
    taps: int
    bias: bool = False


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP has three matrices, and any other two. Only a plain GELU's have biases."""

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
    activation: Activation = "swiglu"
    clamp: tuple[float, float] = (1.0, 0.0)  # clamped_swiglu's slope, and its limit
    bias: bool = False  # in the router, and in each expert's matrices
    shared_gate: bool = False  # a sigmoid of the token weights the shared MLP
    latent: int = 0  # if the experts work on a narrower projection of the token, its width


@dataclass(frozen=True)
class MlpAndExpertsSpec:
    """Gemma 4's MLP beside experts. Each of the two, and the router, has norms of its own."""

    mlp: MlpSpec
    experts: ExpertsSpec


AnyAttentionSpec = AttentionSpec | LatentAttentionSpec
RecurrentSpec = GatedDeltaSpec | Mamba2Spec | ShortConvolutionSpec
MixerSpec = AnyAttentionSpec | RecurrentSpec
FeedForwardSpec = MlpSpec | ExpertsSpec | MlpAndExpertsSpec


def experts_of(feed_forward: FeedForwardSpec | None) -> ExpertsSpec | None:
    if isinstance(feed_forward, MlpAndExpertsSpec):
        return feed_forward.experts
    return feed_forward if isinstance(feed_forward, ExpertsSpec) else None


@dataclass(frozen=True)
class LayerSpec:
    """The mixer looks at other tokens, and the feed-forward at one. A layer may lack either."""

    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None
    norm: NormSpec
    residual_scale: float = 1.0  # multiplies what each of the two adds to the residual
    parallel: bool = False  # the feed-forward reads the layer's input, not the mixer's result
    norm_before: bool = True  # each of the two reads a norm of the residual
    norm_after: bool = False  # what each of the two adds goes through a norm first
    scaled: bool = False  # a learned number multiplies the layer's output
    post_norm: bool = False  # as in BERT, `norm_after` is of the residual, once it is added to


MergerKind = Literal["projection", "pooling", "mlp"]


@dataclass(frozen=True)
class Vision:
    """An encoder reads a tile as patches, and makes a token of each `shuffle` squared."""

    # Its embedding reads a patch, its context is the most patches in a tile, and its head makes
    # the decoder's rows.
    encoder: "ModelSpec"
    tile_size: int  # the side of a square, or 0 if tiles may have any shape
    patch_size: int
    shuffle: int
    image_token: int
    processor: str = "idefics3"  # the family of image processors that makes the tiles
    merger: MergerKind = "projection"
    bidirectional: bool = False  # in the decoder, a tile's tokens all attend to each other
    frames: int = 0  # if a patch is of video, how many frames it spans
    learned_side: int = 0  # if positions are stretched to fit a tile, the side of their square
    # If the decoder's rope is M-RoPE, how many frequencies follow time, rows and columns.
    rope_sections: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        """The most tokens that stand for one tile."""
        return self.encoder.context // self.shuffle**2

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.shuffle

    def grid(self, rgb_bytes: int, width: int) -> tuple[int, int]:
        """A tile's rows and columns of tokens. `width` must be 0 if the model has a `tile_size`."""
        columns, rest = divmod(width or self.tile_size, self.token_side)
        if columns > 0 and not rest and not (width and self.tile_size):
            rows, rest = divmod(rgb_bytes, 3 * columns * self.token_side**2)
            if not rest and (self.tokens if self.tile_size else 1) <= rows * columns <= self.tokens:
                return rows, columns
        raise ValueError("a tile does not fit this model")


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
    # Whether sliding layers drop the KV before their windows. The families of release 0.1.0 do not,
    # since the blocks and passages that users have stored have every layer.
    keeps_only_windows: bool = False
    logit_cap: float = 0.0  # if set, logits are cap * tanh(logit / cap)
    layer_input_size: int = 0  # the width of an embedding that each layer has of each token

    @property
    def mixers(self) -> list[MixerSpec]:
        """Each different mixer once, in the order of the layers."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers if layer.mixer))

    @property
    def attentions(self) -> list[AnyAttentionSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AnyAttentionSpec)]

    @property
    def feed_forwards(self) -> list[FeedForwardSpec]:
        """Each different feed-forward once, in the order of the layers."""
        return list(dict.fromkeys(own.feed_forward for own in self.layers if own.feed_forward))

    @property
    def experts(self) -> list[ExpertsSpec]:
        """Each different mixture of experts once."""
        return [found for own in self.feed_forwards if (found := experts_of(own))]

    @property
    def step_overrun(self) -> int:
        """How far a step may pass its budget of tokens, so as not to end inside a tile."""
        return self.vision.tokens - 1 if self.vision and self.vision.bidirectional else 0

    def context_within(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context:
            raise StartupError(
                f"--max-model-len {max_model_len:,} exceeds this model's context of "
                f"{self.context:,}"
            )
        return max_model_len or self.context
