"""What a worker tells routers of its speed, and its form in a status."""

import math
from dataclasses import dataclass

from common.machine.step_time import Speed, StepTime
from kvrelay.v1 import cluster_pb2 as pb

# For a worker of a release that measures only its rate on prompts, and has yet to do so.
UNMEASURED_TOKENS_PER_SECOND = 1000.0
_USUAL_STEP_TOKENS = 256


@dataclass(frozen=True)
class Pace:
    speed: Speed
    step_tokens: int = _USUAL_STEP_TOKENS
    gap_target: float = math.inf  # in seconds; infinite if only `step_tokens` limits a step
    machine: str = ""  # equal for workers that share cores
    is_guess: bool = False  # it has computed no prompt yet, and has only its trials to go by

    def to_proto(self) -> pb.Pace:
        return pb.Pace(
            alone=_costs_message(self.speed.alone),
            shared=_costs_message(self.speed.shared),
            step_tokens=self.step_tokens,
            itl_target_ms=self.gap_target * 1000 if self.gap_target < math.inf else 0,
            machine=self.machine,
        )

    @classmethod
    def of(cls, status: pb.WorkerStatus) -> "Pace":
        if not (pace := status.pace).step_tokens:
            return _by_rate(status.prompt_tokens_per_second or UNMEASURED_TOKENS_PER_SECOND)
        speed = Speed(_costs(pace.alone), _costs(pace.shared))
        gap_target, is_guess = pace.itl_target_ms / 1000, not status.prompt_tokens_per_second
        return cls(speed, pace.step_tokens, gap_target or math.inf, pace.machine, is_guess)


def _by_rate(tokens_per_second: float) -> Pace:
    costs = StepTime(0, 1 / tokens_per_second, 0, 0, 0)
    return Pace(Speed(costs, costs))


UNMEASURED = _by_rate(UNMEASURED_TOKENS_PER_SECOND)


def _costs_message(costs: StepTime) -> pb.StepTime:
    return pb.StepTime(**costs._asdict())


def _costs(message: pb.StepTime) -> StepTime:
    return StepTime(*(getattr(message, name) for name in StepTime._fields))
