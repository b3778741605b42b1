"""A streamed reply's state, apart from the I/O, so that both clients share it."""

from dataclasses import replace

from kvrelay._messages import join_tool_calls, read_logprob, read_record, read_tool_call
from kvrelay._types import Choice, Chunk, Logprob, Reply, Source, Trace, Usage
from kvrelay.protocol.json_forms import read_source
from kvrelay.protocol.receipts import receipt_to_json
from kvrelay.v1 import inference_pb2 as pb


class Generation:
    """Gathers a reply, and keeps `request` such that sending it again resumes the reply."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self.request = request
        self._resolved: pb.Resolved | None = None
        self._chunks: list[list[Chunk]] = []  # by choice
        self._prompt_logprobs: list[Logprob | None] = []
        self._resumes = 0

    def receive(self, response: pb.GenerateResponse) -> Chunk | None:
        if response.HasField("resolved"):
            self._resumes += self._resolved is not None
            self._resolved = response.resolved
            self.request.sampling.CopyFrom(response.resolved.sampling)
            self.request.request_id = response.resolved.request_id
            self._chunks = self._chunks or [[] for _ in range(response.resolved.sampling.n)]
            if not self.request.resume.choices:  # the reply begins again, and so do these
                self._prompt_logprobs = []
            return None
        if response.prompt_logprobs:
            self._prompt_logprobs += [
                read_logprob(entry) if entry.chosen.HasField("logprob") else None
                for entry in response.prompt_logprobs
            ]
            return None
        assert self._resolved
        resume = self.request.resume
        if not resume.choices:
            resume.system_fingerprint = self._resolved.system_fingerprint
            resume.template_time = self._resolved.template_time
            resume.sources.extend(self._resolved.sources)
            resume.choices.extend(pb.ReceivedChoice() for _ in self._chunks)
        received = resume.choices[response.index]
        received.token_ids.extend(response.token_ids)
        received.raw_logprobs.extend(response.raw_logprobs)
        chunk = Chunk(
            index=response.index,
            text=response.text,
            reasoning=response.reasoning,
            tool_calls=[read_tool_call(piece) for piece in response.tool_calls],
            token_ids=list(response.token_ids),
            logprobs=[read_logprob(entry) for entry in response.logprobs],
            finish_reason=response.finish_reason or None,
            stop_string=response.stop_string or None,
        )
        self._chunks[response.index].append(chunk)
        if not chunk.finish_reason:
            return chunk
        received.finished = True
        return replace(chunk, reply=self._reply(response)) if response.HasField("usage") else chunk

    def _reply(self, last: pb.GenerateResponse) -> Reply:
        assert self._resolved
        last.trace.resumes += self._resumes
        choices = [_join(chunks) for chunks in self._chunks]
        return Reply(
            **vars(choices[0]),
            choices=choices,
            prompt_token_ids=list(self._resolved.prompt_token_ids) or None,
            prompt_logprobs=self._prompt_logprobs or None,
            sources=[Source(**read_source(source)) for source in self._resolved.sources],
            approximate=self._resolved.approximate,
            seed=self._resolved.sampling.seed,
            reproducible=self._resolved.reproducible,
            system_fingerprint=self._resolved.system_fingerprint,
            model=self._resolved.model,
            request_id=self._resolved.request_id,
            usage=read_record(Usage, last.usage),
            trace=read_record(Trace, last.trace),
            receipt=receipt_to_json(last.receipt) if last.HasField("receipt") else None,
        )


def _join(chunks: list[Chunk]) -> Choice:
    return Choice(
        index=chunks[0].index,
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=join_tool_calls(piece for chunk in chunks for piece in chunk.tool_calls),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        finish_reason=chunks[-1].finish_reason or "",
        stop_string=chunks[-1].stop_string,
    )
