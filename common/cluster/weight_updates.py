"""The two rules by which routers and workers agree on an update without a leader."""

from kvrelay.v1.cluster_pb2 import WeightsUpdate


def rank(update: WeightsUpdate) -> tuple[int, str]:
    """Of two updates, the higher counts."""
    return update.changed_at, update.source.weights


def binds(update: WeightsUpdate, started_on: str) -> bool:
    """Whether it applies to a worker that was started on the weights with this digest."""
    return bool(started_on) and started_on in (update.source.weights, *update.replaces)
