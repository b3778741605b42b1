"""What a text encoder computes, and how its texts are prepared."""

from dataclasses import dataclass
from typing import Literal

from common.model.spec import ModelSpec

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Backbone:
    """From tokens to a row for each. `model.names.final_norm` is the norm after the embeddings."""

    model: ModelSpec
    token_types: int  # 0 if it has no table of them
    types_name: str
    first_position: int = 0

    @property
    def max_tokens(self) -> int:
        return self.model.context - self.first_position


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    name: str
    inputs: int
    outputs: int
    activation: Literal["", "tanh", "relu"] = ""
    bias: bool = True
    folder: str = ""  # the subfolder that has its weights, if the backbone's file does not


@dataclass(frozen=True)
class EncoderSpec:
    backbone: Backbone
    max_tokens: int
    pooling: tuple[Pooling, ...]  # their results are joined
    head: tuple[Dense, ...] = ()
    normalize: bool = False

    @property
    def dimensions(self) -> int:
        pooled = len(self.pooling) * self.backbone.model.hidden_size
        return self.head[-1].outputs if self.head else pooled


@dataclass(frozen=True)
class TextSettings:
    prompts: tuple[tuple[str, str], ...] = ()  # each with its name
    default_prompt: str = ""
    pools_prompt: bool = True
    lowercase: bool = False
    sigmoid: bool = True  # of a rerank model's logit, unless a request says otherwise
