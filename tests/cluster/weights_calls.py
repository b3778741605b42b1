"""One worker, called as a router would call it to move it to new weights."""

import queue
import time
from contextlib import contextmanager, suppress

import grpc

from kvrelay.v1 import cluster_pb2, decode_pb2, store_pb2, weights_pb2
from kvrelay.v1.cluster_pb2 import WeightsSource, WeightsUpdate
from kvrelay.v1.cluster_pb2_grpc import WorkerStub
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.inference_pb2 import Sampling
from kvrelay.v1.weights_pb2_grpc import WeightsStub
from tests.cluster.harness import new_salt, wait_for

_OPTIONS = [("grpc.initial_reconnect_backoff_ms", 20), ("grpc.max_reconnect_backoff_ms", 20)]


def update_to(source, *replaces):
    return WeightsUpdate(source=source, changed_at=time.time_ns(), replaces=replaces)


class WorkerCalls:
    def __init__(self, launch, model=None, role="decode", **settings):
        address = launch.service(role, model, **settings)
        ranks = settings.get("pipeline_parallel_size", 1) * settings.get("tensor_parallel_size", 1)
        for rank in range(1, ranks):
            launch.service(role, model, rank=rank, group_address=address, **settings)
        self.channel = launch.enter_context(grpc.insecure_channel(address, _OPTIONS))
        self._weights = WeightsStub(self.channel)

    def status(self):
        asked = cluster_pb2.DescribeRequest()
        return WorkerStub(self.channel).Describe(asked, wait_for_ready=True, timeout=120).status

    def ready(self):
        wait_for(lambda: self.status().state == "ready", "the worker", 900)
        return self

    def wait_until_idle(self):
        wait_for(lambda: not self.status().active_requests, "its replies to end")

    def digests(self):
        return {own.source.weights for own in self.status().weights_state.versions}

    @contextmanager
    def loaded(self, path, **source):
        asked = weights_pb2.LoadWeightsRequest(source=WeightsSource(path=str(path), **source))
        call = self._weights.LoadWeights(asked, timeout=300)
        try:
            yield next(call).version
        finally:
            call.cancel()

    def commit(self, update):
        asked = weights_pb2.CommitWeightsRequest(update=update)
        return list(self._weights.CommitWeights(asked, timeout=120).lagging_routers)

    def update(self, path):
        with self.loaded(path) as version:
            assert not self.commit(
                update_to(version.source, self.status().weights_state.started_on)
            )
        return version

    @contextmanager
    def followed(self, router="router", **first):
        """Yields a function that says what the router needs."""
        messages = queue.SimpleQueue()

        def say(**needs):
            messages.put(weights_pb2.FollowWeightsRequest(router=router, **needs))

        say(**first)
        call = self._weights.FollowWeights.future(iter(messages.get, None), wait_for_ready=True)
        try:
            yield say
        finally:
            messages.put(None)
            with suppress(grpc.RpcError):
                call.result(60)

    def stream(self, fingerprint, prompt, max_tokens=12, *, adapter=None, **fields):
        sampling = Sampling(max_tokens=max_tokens, temperature=0.9, top_p=1, seed=7, logprobs=2)
        handoff = store_pb2.Handoff(
            system_fingerprint=fingerprint, salt=new_salt().encode(), adapter=adapter
        )
        request = decode_pb2.DecodeGenerateRequest(
            token_ids=prompt,
            prompt_tokens=len(prompt),
            sampling=sampling,
            handoff=handoff,
            **fields,
        )
        return DecodeStub(self.channel).Generate(request, timeout=300)

    def generate(self, *arguments, **options):
        return list(token_bits(self.stream(*arguments, **options)))


def token_bits(call):
    for token in (response.token for response in call if response.HasField("token")):
        yield token.id, token.logprob, list(zip(token.top_ids, token.top_logprobs, strict=True))
