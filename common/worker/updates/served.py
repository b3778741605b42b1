"""One version of a worker's weights, with the text and the identity that it is served under."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from common.cluster.settings import ModelSettings
from common.engine.runner.version import Version
from common.grammar.matchers import Matchers
from common.model.files import ModelFiles
from common.model.generation import configured_end_tokens
from common.model.lookup import is_local
from common.worker.loading import LoadedModel
from kvrelay.v1.cluster_pb2 import TextDigests, WeightsSource, WeightsVersion, WorkerStatus

_matchers = weakref.WeakValueDictionary[object, Matchers]()


class Origin:
    """Where some weights were read, and the tokenizer and defaults that were with them."""

    def __init__(
        self, source: WeightsSource, text: TextDigests, files: ModelFiles, vocab_size: int
    ) -> None:
        self.source, self.text = source, text
        # Versions with one tokenizer share its fork server.
        key = files.tokenizer_json, tuple(configured_end_tokens(files)), vocab_size
        self.matchers = _matchers.get(key) or _matchers.setdefault(key, Matchers(files, vocab_size))


def rest_matchers(but: Iterable[Origin]) -> None:
    """Ended replies may still refer to their matchers, until Python's collector finds them."""
    for unused in set(_matchers.values()) - {origin.matchers for origin in but}:
        unused.threads.submit(unused.rest)


def source_of(path: str, tokenizer: str, files: ModelFiles, digest: str) -> WeightsSource:
    """What names these files for good, even if a branch or a link such as `latest` moves."""
    if is_local(path):
        path = str(files.fixed_location)
    return WeightsSource(path=path, revision=files.revision, tokenizer=tokenizer, weights=digest)


@dataclass(eq=False)
class Served:
    """It belongs to the event loop."""

    weights: Version
    identity: WorkerStatus  # as a worker that was started on these weights has it
    origin: Origin
    mapped_bytes: int = 0  # of files, which the system counts as free memory
    noted_files: list[Path] = field(default_factory=list)  # that an update hashed
    jobs: int = 0
    has_served: bool = False

    @staticmethod
    def first(model: LoadedModel, settings: ModelSettings) -> "Served":
        identity, files, decoder = model.identity, model.files, model.decoder
        source = source_of(settings.model, settings.tokenizer or "", files, identity.weights)
        origin = Origin(source, identity.text, files, decoder.spec.vocab_size)
        mapped_bytes = model.weight_bytes if decoder.ops.backend == "native" else 0
        return Served(model.version, identity, origin, mapped_bytes)

    @property
    def digest(self) -> str:
        return self.identity.weights

    def describe_current(self, status: WorkerStatus) -> None:
        """Sets the fields that differ between versions."""
        for name in ("weights", "quantization", "numerics", "system_fingerprint"):
            setattr(status, name, getattr(self.identity, name))
        status.revision = self.origin.source.revision
        status.text.CopyFrom(self.origin.text)

    @property
    def matchers(self) -> Matchers:
        return self.origin.matchers

    def describe(self, origin: Origin | None = None) -> WeightsVersion:
        origin = origin or self.origin
        return WeightsVersion(
            source=origin.source,
            system_fingerprint=self.identity.system_fingerprint,
            quantization=self.identity.quantization,
            text=origin.text,
            active_requests=self.jobs,
        )
