"""Whether new weights can run beside a worker's own."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

from common.machine.errors import StartupError
from common.model.spec import ModelSpec

# How a checkpoint stores these changes no page, no buffer and no adapter's site.
_FREE_NAMES = ("embedding", "head", "expert", "router", "inputs_first")


def check_architecture(new: ModelSpec, served: ModelSpec) -> None:
    names = replace(new.names, **{name: getattr(served.names, name) for name in _FREE_NAMES})
    alike = replace(
        new, names=names, tied_embeddings=served.tied_embeddings, declared=served.declared
    )
    if difference := next(_differences(alike, served, ""), None):
        raise StartupError(
            f"it is of another architecture or shape: {difference}; that needs new workers"
        )


def _differences(new: Any, served: Any, place: str) -> Iterator[str]:
    if new == served:
        return
    if is_dataclass(new) and type(new) is type(served):
        for name in (own.name for own in fields(new)):
            inner = f"{place}.{name}".lstrip(".")
            yield from _differences(getattr(new, name), getattr(served, name), inner)
    elif isinstance(new, tuple) and isinstance(served, tuple) and len(new) != len(served):
        yield f"it has {len(new)} {place}, and the served model {len(served)}"
    elif isinstance(new, tuple) and isinstance(served, tuple):
        for index, pair in enumerate(zip(new, served, strict=True)):
            yield from _differences(*pair, f"{place}[{index}]")
    else:
        theirs, ours = (type(own).__name__ if is_dataclass(own) else own for own in (new, served))
        yield f"its {place} is {theirs}, and the served model's {ours}"
