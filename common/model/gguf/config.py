"""The architectures that kvrelay reads from GGUF files, and how the converter treats each."""

from collections.abc import Callable
from dataclasses import dataclass

from common.machine.errors import StartupError
from common.model.gguf.architectures import dense, experts, gemma, hybrid
from common.model.gguf.architectures.shared import Config
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys

# Keys that change nothing, or that only repeat what the tensors' shapes say.
_INERT = ("vocab_size", "tensor_data_layout", "expert_shared_feed_forward_length")


@dataclass(frozen=True)
class Architecture:
    read: Callable[[Keys, Header], Config]
    paired: bool = False  # queries and keys are reordered, so that rope pairs neighbours
    dealt: bool = False  # value heads are dealt to the key heads in turn, not in runs
    mlp_norm: str = "ffn_norm"  # the norm before the feed-forward
    # Tokens that end a reply whatever their type, and control tokens that here do not.
    ends: tuple[str, ...] = ()
    not_ends: tuple[str, ...] = ()


_POST = "post_attention_norm"
_GRANITE = Architecture(hybrid.granite, paired=True)
_NEMOTRON = Architecture(hybrid.nemotron_h, paired=True, mlp_norm="attn_norm")
ARCHITECTURES = {
    "llama": Architecture(dense.llama, paired=True),
    "qwen2": Architecture(dense.qwen2),
    "qwen3": Architecture(dense.qwen3),
    "qwen3moe": Architecture(experts.qwen3_moe),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "gpt2": Architecture(dense.gpt2),
    "gptneox": Architecture(dense.gpt_neox),
    "deepseek2": Architecture(experts.deepseek),
    "smollm3": Architecture(dense.smollm3, paired=True),
    "olmo2": Architecture(dense.olmo),
    "phi3": Architecture(dense.phi3, ends=("<|end|>",)),
    "mistral3": Architecture(dense.mistral3, paired=True),
    "glm4moe": Architecture(experts.glm4_moe, mlp_norm=_POST, ends=("<|user|>", "<|observation|>")),
    "minimax-m2": Architecture(experts.minimax_m2, ends=("[e~[",)),
    # Here <|end|> closes one message of a reply, such as its reasoning.
    "gpt-oss": Architecture(
        experts.gpt_oss, mlp_norm=_POST, ends=("<|return|>", "<|call|>"), not_ends=("<|end|>",)
    ),
    "gemma3": Architecture(gemma.gemma3, ends=("<eos>", "<end_of_turn>"), not_ends=("</s>",)),
    "gemma4": Architecture(
        gemma.gemma4, ends=("<eos>", "<turn|>", "<|tool_response>"), not_ends=("</s>",)
    ),
    "qwen35": Architecture(hybrid.qwen3_5, dealt=True, mlp_norm=_POST),
    "qwen35moe": Architecture(hybrid.qwen3_5_moe, dealt=True, mlp_norm=_POST),
    "qwen3next": Architecture(hybrid.qwen3_next, mlp_norm=_POST),
    "granitehybrid": Architecture(hybrid.granite_hybrid, paired=True),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "lfm2": Architecture(hybrid.lfm2),
}


def architecture_of(header: Header) -> Architecture:
    name, kind = (header.metadata.get(f"general.{key}") for key in ("architecture", "type"))
    if kind == "adapter" or "adapter.type" in header.metadata:
        raise StartupError("it is a LoRA adapter; merge it into its model with llama-export-lora")
    if kind == "imatrix":
        raise StartupError("it is an importance matrix, not a model")
    if name == "clip":
        raise StartupError("it is an mmproj file; give the language model's file, which finds it")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise StartupError(
            f"the {name!r:.60} architecture is not supported; from GGUF files, kvrelay serves: "
            + ", ".join(ARCHITECTURES)
        )
    return ARCHITECTURES[name]


def read_config(header: Header) -> Config:
    """Refuses by name any key of the architecture's that it does not follow."""
    architecture = architecture_of(header)
    keys = Keys(header.metadata, f"{header.metadata['general.architecture']}.")
    config = architecture.read(keys, header)
    keys.choice("attention.causal", True)
    keys.ignore(*_INERT)
    keys.refuse_unread()
    Keys(header.metadata, "prism.").refuse_unread()  # weights that need their inputs rotated
    return config
