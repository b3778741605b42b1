"""The blocking client."""

import os
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, Unpack, overload

import grpc

from kvrelay._corpus import Corpora
from kvrelay._embedding import (
    Embeddings,
    EmbedOptions,
    Ranking,
    RerankOptions,
    embed_request,
    read_embeddings,
    read_ranking,
    rerank_request,
)
from kvrelay._errors import Error, ServerError
from kvrelay._generation import Generation
from kvrelay._many import DEFAULT_CONCURRENCY, PromptBatch
from kvrelay._messages import read_score, read_update, read_verification
from kvrelay._requests import (
    detokenize_request,
    generate_request,
    requests_to_verify,
    score_request,
    tokenize_request,
)
from kvrelay._types import (
    Chunk,
    GenerateOptions,
    Prompt,
    Reply,
    Score,
    ScoreOptions,
    UpdateResult,
    Verification,
)
from kvrelay.protocol.json_forms import read_adapter, read_status
from kvrelay.protocol.routers import DEFAULT_TARGET, UPDATE_SECONDS, RouterPool
from kvrelay.v1.cluster_pb2 import (
    DrainRequest,
    LoadLoraAdapterRequest,
    StatusRequest,
    UnloadLoraAdapterRequest,
    UpdateWeightsRequest,
)
from kvrelay.v1.cluster_pb2_grpc import ClusterStub
from kvrelay.v1.embedding_pb2_grpc import EmbeddingStub
from kvrelay.v1.inference_pb2_grpc import InferenceStub


class Client:
    """Calls one router, or several in turn. Threads may share it.

    A reply whose router is lost continues on another. `timeout` is the default deadline for a
    whole call, in seconds. `tls` is True to trust the public authorities, or a PEM file of others.
    """

    def __init__(
        self,
        target: str | Sequence[str] = DEFAULT_TARGET,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
    ) -> None:
        self._routers = RouterPool(target, timeout=timeout, api_key=api_key, tls=tls)

    @property
    def corpus(self) -> Corpora:
        """Adds, lists and removes the documents that the `corpus` option draws on."""
        return Corpora(self._routers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._routers.close()

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Reply:
        """Returns the whole reply."""
        *_, last = self.stream(prompt, timeout=timeout, **options)
        assert last.reply
        return last.reply

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        seeds: Iterable[int] | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        seeds: Iterable[int] | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply | Error]: ...

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        seeds: Iterable[int] | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Any]:
        """Each prompt's reply, in order. `timeout` applies to each reply by itself.

        `seeds` has a seed for each prompt. The first error is raised and stops the rest. With
        `return_exceptions`, an error takes its reply's place in the list instead.
        """
        batch = PromptBatch(prompts, concurrency, return_exceptions)
        seeded = batch.seeded(options, seeds)
        return batch.run(lambda at: self.stream(batch.prompts[at], timeout=timeout, **seeded[at]))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk, None, None]:
        """Yields a chunk for each token. Closing the generator stops the work."""
        generation = Generation(generate_request(prompt, options))
        attempts = self._routers.attempts(timeout)
        while True:
            stub = InferenceStub(self._routers.channel(attempts))
            call = stub.Generate(generation.request, timeout=attempts.timeout)
            try:
                for response in call:
                    if chunk := generation.receive(response):
                        attempts.progressed()
                        yield chunk
                        if chunk.reply:
                            return
                raise ServerError("the stream ended before the reply did")
            except grpc.RpcError as error:
                time.sleep(attempts.failed(error, generation.request))
            finally:
                call.cancel()

    def score(
        self,
        prompt: Prompt,
        continuation: str | Sequence[int] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Score:
        """How likely each token of `continuation` is, or without one, each token of `prompt`."""
        request = score_request(prompt, continuation, options)
        return read_score(self._routers.call(lambda on: InferenceStub(on).Score, request, timeout))

    @overload
    def score_many(
        self,
        prompts: Iterable[Prompt],
        continuations: Iterable[str | Sequence[int] | None] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Score]: ...

    @overload
    def score_many(
        self,
        prompts: Iterable[Prompt],
        continuations: Iterable[str | Sequence[int] | None] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Score | Error]: ...

    def score_many(
        self,
        prompts: Iterable[Prompt],
        continuations: Iterable[str | Sequence[int] | None] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Any]:
        """Each prompt's `score`, with its own continuation. The rest is as in `generate_many`."""
        batch = PromptBatch(prompts, concurrency, return_exceptions)
        following = batch.one_each("continuations", continuations)

        def score(at: int) -> Generator[Score, None, None]:
            yield self.score(batch.prompts[at], following[at], timeout=timeout, **options)

        return batch.run(score)

    def verify(
        self, reply: Reply | Mapping[str, Any], *, timeout: float | None = None
    ) -> Verification:
        """Draws a reply's tokens again, and compares. It raises an error if that cannot be done.

        `reply` was made with `return_receipt`. It may be any route's JSON, or a receipt alone.
        """
        requests, responses = requests_to_verify(reply), []
        for request in requests:
            response = self._routers.call(lambda on: InferenceStub(on).Verify, request, timeout)
            responses.append(response)
            if not response.reproduced:
                break
        return read_verification(requests, responses)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        add_special_tokens: bool | None = None,
        model: str | None = None,
        system_fingerprint: str | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """The tokens that `generate` would make of a text or a chat."""
        request = tokenize_request(
            prompt,
            tools=tools,
            tool_choice=tool_choice,
            chat_template_kwargs=chat_template_kwargs,
            reasoning_effort=reasoning_effort,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
            add_special_tokens=add_special_tokens,
            model=model,
            system_fingerprint=system_fingerprint,
        )
        return list(
            self._routers.call(lambda on: InferenceStub(on).Tokenize, request, timeout).token_ids
        )

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        model: str | None = None,
        system_fingerprint: str | None = None,
        timeout: float | None = None,
    ) -> str:
        """The text that these tokens spell, with the names of any special tokens."""
        request = detokenize_request(token_ids, model=model, system_fingerprint=system_fingerprint)
        response = self._routers.call(lambda on: InferenceStub(on).Detokenize, request, timeout)
        return str(response.text)

    def token_strs(
        self,
        token_ids: Sequence[int],
        *,
        model: str | None = None,
        system_fingerprint: str | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Each token as the tokenizer's vocabulary writes it."""
        request = detokenize_request(
            token_ids, model=model, system_fingerprint=system_fingerprint, return_token_strs=True
        )
        response = self._routers.call(lambda on: InferenceStub(on).Detokenize, request, timeout)
        return list(response.token_strs)

    def embed(
        self,
        texts: str | Sequence[str] | Sequence[Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """A vector for each of up to 2,048 texts, from the cluster's --embedding-model."""
        request = embed_request(texts, options)
        response = self._routers.call(lambda on: EmbeddingStub(on).Embed, request, timeout)
        return read_embeddings(response)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """Orders up to 2,048 documents by the cluster's --rerank-model."""
        request = rerank_request(query, documents, options)
        response = self._routers.call(lambda on: EmbeddingStub(on).Rerank, request, timeout)
        return read_ranking(request, response)

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The cluster as a router sees it, in the form of `kvrelay status --json`."""
        return read_status(
            self._routers.call(lambda on: ClusterStub(on).Status, StatusRequest(), timeout)
        )

    def drain(self, worker: str, *, timeout: float | None = None) -> str:
        """Asks the process with this id or address to drain and stop. Returns its id at once."""
        request = DrainRequest(worker=worker)
        return str(self._routers.call(lambda on: ClusterStub(on).Drain, request, timeout).worker_id)

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        *,
        load_inplace: bool = False,
        model: str = "",
        timeout: float | None = None,
    ) -> dict[str, str]:
        """Serves a LoRA adapter as the `model` of this name. Returns its entry in `status`.

        `model` is the served model that it adapts, by default the first.
        """
        request = LoadLoraAdapterRequest(
            lora_name=lora_name,
            lora_path=os.fspath(lora_path),
            load_inplace=load_inplace,
            model=model,
        )
        response = self._routers.call(lambda on: ClusterStub(on).LoadLoraAdapter, request, timeout)
        return read_adapter(response.adapter)

    def unload_lora_adapter(self, lora_name: str, *, timeout: float | None = None) -> None:
        """Stops serving it to new requests. Replies that have begun go on."""
        request = UnloadLoraAdapterRequest(lora_name=lora_name)
        self._routers.call(lambda on: ClusterStub(on).UnloadLoraAdapter, request, timeout)

    def update_weights(
        self,
        path: str | os.PathLike[str],
        *,
        model: str = "",
        revision: str = "",
        timeout: float | None = None,
    ) -> UpdateResult:
        """Moves a model to the weights at `path`, and returns once every new request gets them.

        `path` is a hub id, or an absolute path that routers and workers can all read. Loading may
        take minutes, so the client's default timeout does not apply.
        """
        request = UpdateWeightsRequest(path=os.fspath(path), revision=revision, model=model)
        response = self._routers.call(
            lambda on: ClusterStub(on).UpdateWeights, request, timeout or UPDATE_SECONDS
        )
        return read_update(response)
