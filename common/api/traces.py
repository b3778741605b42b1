"""The one `Trace` that a reply reports for several choices or prompts."""

from collections.abc import Sequence

from kvrelay.v1.inference_pb2 import Trace

_COUNTS = ("prefilled_tokens", "pulled_tokens", "decode_prompt_tokens", "fallbacks", "resumes")


def joint_trace(traces: Sequence[Trace]) -> Trace:
    """The workers and times of the first trace, with the counts of all of them added up."""
    joint = Trace()
    joint.CopyFrom(traces[0])
    for name in _COUNTS if len(traces) > 1 else ():
        setattr(joint, name, sum(getattr(trace, name) for trace in traces))
    return joint
