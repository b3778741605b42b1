"""A model as data: all that the one decoder needs to know about it."""

from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any

from common.machine.errors import StartupError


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
class Rope:
    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None


@dataclass(frozen=True)
class Routing:
    """How a token's experts are chosen and weighted. Ties go to the lowest."""

    per_token: int
    normalize: bool = True  # the chosen ones' weights add up to 1
    scale: float = 1.0
    sigmoid: bool = False  # scores are sigmoids, with a learned bias for choosing; else a softmax
    groups: int = 1
    groups_per_token: int = 1  # by their best score, or with sigmoids their best two


@dataclass(frozen=True)
class Experts:
    count: int
    size: int
    routing: Routing
    shared_size: int = 0  # of an MLP that every token goes through as well
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Latent:
    """Every head attends to one vector for each token: its rotated part, then its latent."""

    rank: int
    rope_dim: int
    key_dim: int  # of a head's part that is not rotated
    value_dim: int
    query_rank: int  # 0 if queries are not compressed
    interleaved: bool  # the checkpoint rotates neighbours, not halves


@dataclass(frozen=True)
class WeightNames:
    """Tensors in the checkpoint, less `.weight`. `{0}` is the layer, and `{1}` the expert."""

    embedding: str = "model.embed_tokens"
    positions: str = ""
    attention_norm: str = "model.layers.{0}.input_layernorm"
    attention: str = "model.layers.{0}.self_attn"
    fused_qkv: str = ""
    attention_out: str = "model.layers.{0}.self_attn.o_proj"
    mlp_norm: str = "model.layers.{0}.post_attention_layernorm"
    gate: str = "model.layers.{0}.mlp.gate_proj"
    up: str = "model.layers.{0}.mlp.up_proj"
    down: str = "model.layers.{0}.mlp.down_proj"
    router: str = "model.layers.{0}.mlp.gate"
    # Gate, up and down; or two tensors that stack all experts: gate above up, and down.
    expert: tuple[str, ...] = tuple(
        f"model.layers.{{0}}.mlp.experts.{{1}}.{name}_proj" for name in ("gate", "up", "down")
    )
    shared_expert: str = "model.layers.{0}.mlp.shared_experts"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    inputs_first: bool = False  # a layer's matrices are stored as [inputs][outputs]

    def moved(self, old: str, new: str) -> "WeightNames":
        """With `new` in place of the prefix `old`."""
        names = ((field.name, getattr(self, field.name)) for field in fields(self))
        changes: dict[str, Any] = {
            key: new + name.removeprefix(old)
            for key, name in names
            if isinstance(name, str) and name.startswith(old)
        }
        return replace(self, **changes)


@dataclass(frozen=True)
class Vision:
    """A tower reads a square tile as patches. Each square of `shuffle` by `shuffle` is a token."""

    tower: "ModelSpec"  # its embedding reads a patch, and its head makes the decoder's rows
    tile_size: int
    patch_size: int
    shuffle: int
    image_token: int

    @property
    def tokens(self) -> int:
        return self.tower.context // self.shuffle**2


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: Rope | None  # None for learned positions
    tied_embeddings: bool
    names: WeightNames = WeightNames()
    layer_norm: bool = False  # in place of RMS norm
    gelu: bool = False  # an MLP of two matrices with biases, in place of SwiGLU
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # RMS norm over each head, before rope
    windows: tuple[int, ...] = ()  # for each layer, the keys that a query sees; 0 for all
    attention_scale: float | None = None  # None for 1 / sqrt(head_dim)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    float32_inputs: bool = False  # the native ops do not round activations and queries to bf16
    experts: Experts | None = None
    latent: Latent | None = None
    vision: Vision | None = None

    def experts_in(self, layer: int) -> Experts | None:
        return None if self.experts and layer in self.experts.dense_layers else self.experts

    def identity(self) -> object:
        return _unusual(self)

    def context_within(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context:
            raise StartupError(
                f"--max-model-len {max_model_len:,} exceeds this model's context of "
                f"{self.context:,}"
            )
        return max_model_len or self.context


def _unusual(value: Any) -> object:
    """Fields at their defaults are left out, so that adding one keeps stored blocks valid."""
    if not is_dataclass(value):
        return value
    return [
        (field.name, _unusual(own))
        for field in fields(value)
        if (own := getattr(value, field.name)) != field.default or field.default is MISSING
    ]
