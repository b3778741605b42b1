"""Where a family's checkpoints keep each tensor."""

from dataclasses import dataclass, fields, replace
from typing import Any

# How the names end of masks and tables that older checkpoints store, and nothing reads.
STORED_CONSTANTS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", ".position_ids")


@dataclass(frozen=True)
class WeightNames:
    """Tensor names without `.weight`, which default to Llama's.

    `{0}` stands for the layer's number, and `{1}` for the expert's.
    """

    embedding: str = "model.embed_tokens"
    positions: str = ""
    attention_norm: str = "model.layers.{0}.input_layernorm"
    attention: str = "model.layers.{0}.self_attn"
    fused_qkv: str = ""  # one tensor for queries, keys and values, if the family has one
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
    qkv_by_head: bool = False  # `fused_qkv` has each head's query, key and value together
    # Latent attention's kv_b_proj is stored as k_b_proj, transposed for each head, and v_b_proj.
    absorbed: bool = False

    def moved(self, old: str, new: str) -> "WeightNames":
        """The same names, with the prefix `new` in place of `old`."""
        names = ((field.name, getattr(self, field.name)) for field in fields(self))
        changes: dict[str, Any] = {
            key: new + name.removeprefix(old)
            for key, name in names
            if isinstance(name, str) and name.startswith(old)
        }
        return replace(self, **changes)


LLAMA_NAMES = WeightNames()
