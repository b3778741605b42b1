"""A router process: builds the stages, joins them, and serves gRPC and HTTP on one event loop."""

import logging
from collections.abc import Collection
from functools import partial

from prometheus_client.core import GaugeMetricFamily, Metric

from common.cluster.addresses import bind, join_address
from common.cluster.credentials import Certificate
from common.cluster.service import PublicPort, Service
from common.cluster.settings import ModelSettings, RouterSettings, ServiceSettings
from common.machine.errors import StartupError
from kvrelay.v1.cluster_pb2 import WorkerStatus
from router_svc.api.gate import RequestGate
from router_svc.api.grpc.embedding import EmbeddingApi
from router_svc.api.grpc.inference import ClusterApi, InferenceApi
from router_svc.api.grpc.public_service import check_call
from router_svc.api.http.adapters import adapter_routes
from router_svc.api.http.app import make_app
from router_svc.api.http.embeddings import embedding_routes
from router_svc.api.http.models import model_routes
from router_svc.api.http.server import serving_http
from router_svc.api.tenants import Tenants
from router_svc.cluster.adapters import Adapters
from router_svc.cluster.membership import Membership
from router_svc.corpora.api import CorpusApi
from router_svc.corpora.calls import CorpusCalls
from router_svc.corpora.corpora import Corpora
from router_svc.corpora.expansion import expand_prompt
from router_svc.corpora.routes import corpus_routes
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.encoding import PassageEncoder
from router_svc.encoders import Encoders
from router_svc.observe import latencies
from router_svc.observe.records import Recorder
from router_svc.preprocess.preprocessor import Preprocessor
from router_svc.preprocess.served_model import ServedModel, load_served_model
from router_svc.router import Router

log = logging.getLogger(__name__)

_DRAIN_DELAY_SECONDS = 2.0


async def run(
    model_settings: ModelSettings, service_settings: ServiceSettings, settings: RouterSettings
) -> None:
    settings.check_exposure(service_settings)
    host, tenants = service_settings.host, Tenants(settings)
    service = Service("router", service_settings, _public_port(settings, tenants))
    # The port is taken first, so that a clash is reported before the slow loading of the model.
    with bind(host, settings.port, "--port", listen=True) as http_socket:
        model = load_served_model(model_settings, settings)
        peers = [address.strip() for address in settings.peers.split(",") if address.strip()]
        members = Membership(service, model.status, peers)
        dispatcher = Dispatcher(members, settings, service.counters)
        names = [*model.names, *(name for own in model.encoders for name in own.names)]
        adapters = Adapters(members, settings, names, service.counters)

        recorder = Recorder(service.counters)
        encoders = Encoders(model.encoders, settings, dispatcher, recorder)

        # Corpora reach the stages through two hooks: one encodes passages, one expands a prompt.
        encoder = PassageEncoder(dispatcher, settings, model.layers)
        hooks = encoder, encoders.embedder, encoders.reranker
        corpora = Corpora(model, members, *hooks, settings.queue_timeout, service.counters)
        preprocessor = Preprocessor(model, adapters, partial(expand_prompt, corpora))

        router = Router(model, preprocessor, dispatcher, recorder)
        gate = RequestGate(service, tenants, dispatcher.admission)
        InferenceApi(router, gate, settings.client_timeout).register(service)
        EmbeddingApi(encoders, gate, settings.client_timeout).register(service)
        ClusterApi(members, adapters).register(service)
        corpus_calls = CorpusCalls(corpora)
        CorpusApi(corpus_calls, gate, settings.client_timeout).register(service)
        routes = (
            model_routes(model, adapters) + adapter_routes(adapters) + embedding_routes(encoders)
        )
        routes += corpus_routes(corpus_calls, gate)
        app = make_app(service, router, gate, members, settings, routes)

        role = _RouterRole(service, model, adapters, dispatcher, gate, settings.wait_for_peers)
        service.is_ready, service.extra_metrics = role.is_ready, role.metrics
        async with service:
            service.spawn(members.follow())
            service.spawn(corpora.owners.follow())
            service.spawn(tenants.follow())
            service.spawn(adapters.follow())
            service.spawn(role.load_modules())
            async with serving_http(app, http_socket, settings, service.stop_requested.set):
                log.info("HTTP on %s://%s", settings.scheme, join_address(host, settings.port))
                await service.serve(role)
                await gate.close()
            if role.failure:
                raise role.failure


def _public_port(settings: RouterSettings, tenants: Tenants) -> PublicPort:
    certificate = Certificate.read("ssl", settings.ssl_certfile, settings.ssl_keyfile)
    return PublicPort(
        partial(check_call, tenants),
        certificate.for_server() if certificate else None,
        _DRAIN_DELAY_SECONDS if settings.drain_delay is None else settings.drain_delay,
        settings.max_connection_age,
    )


class _RouterRole:
    """What a router tells probes, Prometheus and the rest of the cluster about itself."""

    def __init__(
        self,
        service: Service,
        model: ServedModel,
        adapters: Adapters,
        dispatcher: Dispatcher,
        gate: RequestGate,
        waits_for_peers: bool,
    ) -> None:
        self._service, self._model, self._gate = service, model, gate
        self._members, self._admission = dispatcher.members, dispatcher.admission
        self._adapters, self._waits_for_peers = adapters, waits_for_peers
        self.failure: StartupError | None = None

    async def load_modules(self) -> None:
        """Only workers can tell that one of --lora-modules is bad. The router then stops."""
        try:
            await self._adapters.load_modules()
        except StartupError as error:
            self.failure = error
            self._service.stop_requested.set()

    def is_ready(self) -> bool:
        # --wait-for-peers delays only the first readiness, and not that after a peer is lost.
        self._waits_for_peers = self._waits_for_peers and not self._members.all_peers_are_ready()
        has_decode = bool(self._members.ready("decode"))
        is_waiting = self._waits_for_peers or bool(self._adapters.problem)
        return self._service.state == "ready" and has_decode and not is_waiting

    def describe(self, status: WorkerStatus) -> None:
        status.MergeFrom(self._model.status)
        status.active_requests = self._gate.open_calls
        status.queued_requests = self._admission.queued
        status.queued_tokens = self._admission.queued_tokens
        problems = (
            self._gate.tenants.problem,
            self._members.model_mismatch(),
            self._adapters.problem,
        )
        status.problem = "; ".join(filter(None, problems))

    def metrics(self) -> list[Metric]:
        """The metrics that do not follow from the router's status."""
        meaning, is_degraded = "1 while Redis is unusable.", self._members.index == "degraded"
        degraded = GaugeMetricFamily("kvrelay_index_degraded", meaning, is_degraded)
        served = len(self._adapters.served())
        adapters = GaugeMetricFamily("kvrelay_adapters", "LoRA adapters that are served.", served)
        return [*latencies.collect(), degraded, adapters]

    def cached_blocks(self) -> Collection[bytes]:
        return ()
