"""What a layer does around its mixer or its feed-forward: a norm before it, after it, or both."""

from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Columns, Operand, Rows


class Branch:
    """A branch reads the residual, and its result is added to `into`."""

    @staticmethod
    def tensors(site: Site, key: str, before: str, after: str) -> Tensors:
        """`before` and `after` name the two norms. An empty name leaves one out."""
        names = {f"{key} before": before, f"{key} after": after}
        spec, width = site.layer.norm, site.model.hidden_size
        return {
            own: Norm.tensors(spec, site.name(name), width) for own, name in names.items() if name
        }

    def __init__(self, site: Site, parameters: Parameters, space: Workspace, key: str) -> None:
        self._ops, self._space, width = space.ops, space, site.model.hidden_size
        self._before, self._after = (
            Norm(site.layer.norm, parameters, own) if own in parameters.vectors else None
            for own in (f"{key} before", f"{key} after")
        )
        self._post: Norm | None = None
        if site.layer.post_norm:
            self._post, self._after = self._after, None
        if self._after:
            self._result = Columns(space.rows(key, width), 0, width)

    def read(self, rows: int) -> Operand:
        residual, normed = self._space.residual, self._space.normed
        if self._before:
            self._before.write(residual, normed, rows)
        else:
            self._ops.to_operand(residual, normed, rows)
        return normed

    def open(self, into: Rows, rows: int) -> Rows:
        """What the branch should add its result to. `close` must follow."""
        if not self._after:
            return into
        self._ops.combine("copy", self._result, self._space.number(0), rows)
        return self._result.rows

    def close(self, into: Rows, rows: int) -> None:
        if self._after:
            self._after.apply_to_heads(self._result.rows, 0, 1, rows)
            self._ops.combine("add", self._result._replace(rows=into), self._result, rows)
        if self._post:
            self._post.apply(into, rows)
