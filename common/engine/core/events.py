"""What the step loop tells the owner of a sequence."""

from dataclasses import dataclass

from common.engine.core.sampling import Sample


class EngineError(Exception):
    """The engine has died or frozen. Another worker could serve the request."""


class NotFiniteError(Exception):
    """The model's logits were NaN or infinite, as they would be on any worker."""

    def __init__(self) -> None:
        super().__init__("the model's logits are not finite")


class NothingAllowedError(Exception):
    """The request's own settings ruled out every token."""


@dataclass(frozen=True, slots=True)
class Reservation:
    """The sequence has pages. Its owner may now load KV into them, and must then start it."""

    page_generation: int
    cached_blocks: int


@dataclass(frozen=True, slots=True)
class Progress:
    """The first `whole` blocks have all their layers, and those up to `end` have `layers`."""

    whole: int
    end: int
    layers: int


@dataclass(frozen=True, slots=True)
class Sampled:
    sample: Sample
    finish_reason: str
    whole_blocks: int  # whose KV is computed
    computed_here: int


@dataclass(frozen=True, slots=True)
class Scored:
    samples: list[Sample]


Event = Reservation | Progress | Sampled | Scored | Exception
