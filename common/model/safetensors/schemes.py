"""What a checkpoint's config says of how its matrices are quantised, whichever tool wrote it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from common.machine.errors import StartupError
from common.model.quantization.formats import GROUP

# "packed", "int8" and "fp8" store a row for each output. The others store a column for each.
Layout = Literal["awq", "gptq", "gptq_v2", "packed", "int8", "fp8"]


class Scheme(NamedTuple):
    """How one matrix is stored. Its values, in this order, enter the weights' identity."""

    layout: Layout
    bits: int
    block: int  # inputs that share a scale; 0 for a whole row
    block_rows: int = 1  # outputs that share a scale; 0 for all of them
    symmetric: bool = True
    act_order: bool = False  # a tensor of the checkpoint says which block each input is in


@dataclass(frozen=True)
class Schemes:
    """Each module's scheme, or None where the config says that it is not quantised.

    Which modules are in fact quantised is read from the tensors: configs name modules by their
    classes too, which only a torch model knows.
    """

    method: str
    by_pattern: Sequence[tuple[re.Pattern[str], Scheme | None]]  # the first match counts
    by_name: Mapping[str, Scheme | None] = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        """False if only activations or KV are quantised."""
        return any(self.by_name.values()) or any(scheme for _, scheme in self.by_pattern)

    def of(self, module: str) -> Scheme | None:
        if module in self.by_name:
            return self.by_name[module]
        return next((scheme for pattern, scheme in self.by_pattern if pattern.match(module)), None)


EVERY_MODULE = re.compile("")


def unsupported(what: str, way_out: str) -> StartupError:
    return StartupError(
        f"this checkpoint is quantised with {what}, which kvrelay cannot read; {way_out}"
    )


def require_among(method: str, option: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        choices = ", ".join(map(str, allowed))
        raise unsupported(f"{method} {option} {value}", f"it reads {choices}")


def block_of(method: str, group_size: int) -> int:
    """Configs write -1 for one scale a row."""
    if group_size != -1 and (group_size <= 0 or group_size % GROUP):
        way_out = f"it reads multiples of {GROUP}, and one scale a row"
        raise unsupported(f"{method} group size {group_size}", way_out)
    return max(group_size, 0)
