"""Takes a GGUF file's tensors one by one, checks their shapes, and names them as a spec does."""

from itertools import dropwhile

from common.machine.errors import StartupError
from common.model.gguf.header import Header, StoredTensor
from common.model.gguf.views import View
from common.model.spec import ModelSpec


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama-quantize drops a tensor's outer axes of length 1."""
    return tuple(dropwhile((1).__eq__, shape))


class Finder:
    """A stored name is relative to `block`. In a spec's name, `{0}` stands for `layer`."""

    def __init__(self, spec: ModelSpec, header: Header) -> None:
        self.names, self.hidden = spec.names, spec.hidden_size
        self.views: dict[str, View] = {}
        self.layer, self._block, self._left = 0, "", dict(header.tensors)

    def enter(self, layer: int, blocks: str = "blk") -> None:
        self.layer, self._block = layer, f"{blocks}.{layer}."

    def peek(self, stored: str) -> StoredTensor | None:
        return self._left.get(self._block + stored)

    def skip(self, *stored: str) -> None:
        for name in stored:
            self._left.pop(self._block + name, None)

    def pop(self, stored: str, *shape: int) -> StoredTensor:
        if (tensor := self._left.pop(stored := self._block + stored, None)) is None:
            raise StartupError(f"it lacks the tensor {stored}")
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise StartupError(
                f"{stored} has shape {tensor.shape}, but the metadata implies {shape}"
            )
        if len(shape) not in (2, 3):
            _require_floats(stored, tensor)
        return tensor._replace(shape=shape)

    def pop_floats(self, stored: str, *shape: int, seen_as: tuple[int, ...]) -> StoredTensor:
        """For a tensor that is no matrix, though it may be stored in the shape of one."""
        _require_floats(self._block + stored, tensor := self.pop(stored, *shape))
        return tensor._replace(shape=seen_as)

    def add(self, name: str, view: View | StoredTensor) -> None:
        self.views[name.format(self.layer)] = view if isinstance(view, View) else View(view)

    def take(self, stored: str, name: str, *shape: int, bias: bool = False) -> None:
        self.add(f"{name}.weight", self.pop(f"{stored}.weight", *shape))
        if bias:
            self.add(f"{name}.bias", self.pop(f"{stored}.bias", shape[0]))

    def refuse_others(self, spare_prefixes: tuple[str, ...] = ()) -> None:
        for name in self._left:
            if not name.startswith(spare_prefixes):
                raise StartupError(
                    f"it has the tensor {name!r:.100}, which kvrelay would leave out of the result"
                )


def _require_floats(name: str, tensor: StoredTensor) -> None:
    if tensor.type_name not in ("F32", "F16", "BF16"):
        raise StartupError(f"{name} is {tensor.type_name}; only matrices may be quantised")
