"""How a router's model and its workers' differ, in the words of status."""

from collections import Counter
from collections.abc import Iterable

from kvrelay.v1.cluster_pb2 import WorkerStatus

ENGINE_ROLES = ("prefill", "decode")
_WITHOUT_WEIGHTS = ("starting", "lost")


def _why_unused(worker: WorkerStatus, router: WorkerStatus) -> str:
    """Why the router cannot use this worker of its model; empty if it can."""
    # A worker of release 0.1, or one without tokenizer files, cannot tell its vocabulary.
    if worker.text.vocabulary not in ("", router.text.vocabulary):
        return (
            f"unused: its vocabulary is not this router's, though both are named {router.model!r}; "
            "it needs a router that was started on its model"
        )
    return ""


def why_outdated(router: WorkerStatus, workers: Iterable[WorkerStatus]) -> str:
    """Names the router's template or defaults if a worker's model has others; else empty."""
    for worker in workers:
        ours, theirs = router.text, worker.text
        differs = {
            "chat template": theirs.chat_template not in ("", ours.chat_template),
            "generation defaults": theirs.defaults not in ("", ours.defaults),
        }
        if aspects := " and ".join(name for name in differs if differs[name]):
            return (
                f"replies use its own {aspects}, and the model of {worker.id} has another version; "
                "if the router's is the older, restart it on that model"
            )
    return ""


def _why_no_encoder(worker: WorkerStatus, router: WorkerStatus) -> str:
    theirs = {own.settings for own in worker.encoders}
    lacking = [f"--{own.task}-model" for own in router.encoders if own.settings not in theirs]
    return f"it does not have this router's {' or '.join(lacking)}" if lacking else ""


def name_mismatches(workers: Iterable[WorkerStatus], *models: WorkerStatus) -> None:
    """Sets the `problem` of each worker that is unused, or shares no blocks with the majority.

    `models` describe those that the router serves.
    """
    engines = [status for status in workers if status.role in ENGINE_ROLES and status.model]
    names = [model.model for model in models]
    for status in engines:
        if status.model not in names:
            ours = " and ".join(map(repr, names))
            status.problem = f"unused: it serves {status.model!r}, and this router {ours}"
    for model in models:
        _compare([status for status in engines if status.model == model.model], model)


def _compare(engines: list[WorkerStatus], router: WorkerStatus) -> None:
    for status in engines:
        status.problem = _why_unused(status, router) or status.problem
    engines = [own for own in engines if own.state not in _WITHOUT_WEIGHTS and not own.problem]
    counts = Counter(status.system_fingerprint for status in engines)
    majority = max(
        engines,
        key=lambda status: (counts[status.system_fingerprint], status.role == "decode"),
        default=WorkerStatus(),
    )
    for status in engines:
        aspects = ("weights", "quantization", "kv_dtype", "backend", "numerics")
        differing = [name for name in aspects if getattr(status, name) != getattr(majority, name)]
        if status.system_fingerprint != majority.system_fingerprint:
            cause = ", ".join(differing) or "--mixed-numerics, or only one has a --speculate head"
            status.problem = f"shares no blocks with {majority.id}: different {cause}"
        status.problem = status.problem or _why_no_encoder(status, router)
