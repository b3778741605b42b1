"""Converts steps and expert loads to and from the messages that ranks exchange."""

import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.runner.decoder import Decoder
from common.engine.sharding.microbatches import Microbatches
from common.kv.tiles import TileSpan
from kvrelay.v1 import group_pb2 as pb
from kvrelay.v1.cluster_pb2 import ExpertLoad


def write_step(microbatches: Microbatches, version: str = "") -> pb.JoinResponse:
    command = pb.JoinResponse(step=pb.Step(version=version))
    for microbatch in microbatches:
        add = command.step.halves.add().spans.add
        for chunk in microbatch:
            message = add(
                token_ids=chunk.tokens, start=chunk.start, pages=chunk.pages, logits=chunk.logits
            )
            message.window_pages.extend(chunk.window_pages or ())
            message.states.update(dict(chunk.states))
            message.tiles.extend(pb.StepSpan.TileSpan(**own._asdict()) for own in chunk.tiles)
            message.features.update({position: rows.tobytes() for position, rows in chunk.features})
    return command


def read_step(step: pb.Step, width: int) -> Microbatches:
    def read(chunk: pb.StepSpan) -> ScheduledChunk:
        features = tuple(
            (position, np.frombuffer(data, np.float32).reshape(-1, width))
            for position, data in sorted(chunk.features.items())
        )
        return ScheduledChunk(
            *(list(chunk.token_ids), chunk.start, list(chunk.pages), chunk.logits, features),
            window_pages=list(chunk.window_pages) or None,
            states=tuple(sorted(chunk.states.items())),
            tiles=tuple(TileSpan(t.start, t.rows, t.columns, t.bidirectional) for t in chunk.tiles),
        )

    return [[read(chunk) for chunk in microbatch.spans] for microbatch in step.halves]


def expert_loads(decoder: Decoder, rank: int) -> list[ExpertLoad]:
    routed = decoder.routed_tokens().items()
    return [ExpertLoad(layer=layer, tokens=tokens, rank=rank) for layer, tokens in routed]
