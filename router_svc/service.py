"""A router process: builds the stages, joins them, and serves gRPC and HTTP on one event loop."""

import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from common.cluster.addresses import bind, join_address
from common.cluster.credentials import Certificate
from common.cluster.more_models import MoreModels, check_names, settings_for
from common.cluster.service import PublicPort, Service
from common.cluster.settings import ModelSettings, RouterSettings, ServiceSettings
from common.cluster.update_reports import report_update
from common.machine.errors import StartupError
from kvrelay.v1.cluster_pb2 import WorkerStatus
from router_svc.api.gate import RequestGate
from router_svc.api.grpc.embedding import EmbeddingApi
from router_svc.api.grpc.inference import ClusterApi, InferenceApi
from router_svc.api.grpc.public_service import check_call
from router_svc.api.http.app import make_app
from router_svc.api.http.embeddings import embedding_routes
from router_svc.api.http.monitoring import monitoring_routes
from router_svc.api.http.server import serving_http
from router_svc.api.tenants import Tenants
from router_svc.cluster.membership import Membership
from router_svc.corpora.api import CorpusApi
from router_svc.corpora.calls import CorpusCalls
from router_svc.corpora.corpora import Corpora, SharedCorpora
from router_svc.corpora.expansion import expand_prompt
from router_svc.corpora.owners import Owners
from router_svc.corpora.routes import corpus_routes
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.encoding import PassageEncoder
from router_svc.encoders import Encoders
from router_svc.models.model import Model
from router_svc.models.models import Models
from router_svc.observe.metrics import router_metrics
from router_svc.observe.records import Recorder
from router_svc.preprocess.preprocessor import ExpandPrompt
from router_svc.preprocess.served_model import ServedModel, load_served_model

log = logging.getLogger(__name__)

_DRAIN_DELAY_SECONDS = 2.0


async def run(
    first: ModelSettings,
    more: MoreModels,
    service_settings: ServiceSettings,
    settings: RouterSettings,
) -> None:
    settings.check_exposure(service_settings)
    further = [(settings_for(own, first), settings_for(own, settings)) for own in more.entries()]
    host, tenants = service_settings.host, Tenants(settings)
    service = Service("router", service_settings, _public_port(settings, tenants))
    # The port is taken first, so that a clash is reported before the slow loading of the models.
    with bind(host, settings.port, "--port", listen=True) as http_socket:
        peers = [address.strip() for address in settings.peers.split(",") if address.strip()]
        members, recorder = Membership(service, peers), Recorder(service.counters)
        owners = Owners(members, settings.queue_timeout)
        corpora = SharedCorpora(owners, first.name, service.counters)
        models = _load_models([(first, settings), *further], service, members, recorder, corpora)
        members.describe_models = models.describe

        first_model = models.first
        encoders = Encoders(first_model.served.encoders, settings, first_model.dispatcher, recorder)
        corpora.embedder, corpora.reranker = encoders.embedder, encoders.reranker
        corpus_calls = CorpusCalls(owners, partial(_open_corpora, corpora, first_model, settings))

        gate = RequestGate(service, tenants, models)
        InferenceApi(models, gate, settings.client_timeout).register(service)
        EmbeddingApi(encoders, gate, settings.client_timeout).register(service)
        ClusterApi(members, models).register(service)
        CorpusApi(corpus_calls, gate, settings.client_timeout).register(service)
        routes = embedding_routes(encoders) + corpus_routes(corpus_calls, gate)
        routes += monitoring_routes(service, members, recorder)
        app = make_app(service, models, gate, members, settings, routes)

        role = _RouterRole(service, members, models, gate, settings.wait_for_peers)
        service.is_ready = role.is_ready
        service.extra_metrics = lambda: router_metrics(
            members.snapshot(), recorder.usage, with_tenants=settings.open_tenant_metrics
        )
        async with service:
            for work in (members.follow(), owners.follow(), tenants.follow()):
                service.spawn(work)
            for model in models:
                for work in (*model.background_work(), role.load_modules(model)):
                    service.spawn(work)
            async with serving_http(app, http_socket, settings, service.stop_requested.set):
                log.info("HTTP on %s://%s", settings.scheme, join_address(host, settings.port))
                await service.serve(role)
                await gate.close()
            if role.failure:
                raise role.failure


def _load_models(
    settings: list[tuple[ModelSettings, RouterSettings]],
    service: Service,
    members: Membership,
    recorder: Recorder,
    corpora: SharedCorpora,
) -> Models:
    check_names([model for model, _ in settings])
    names, models = [name for model, _ in settings for name in model.names], []
    for own in settings:
        served = load_served_model(*own)
        served = replace(served, others=tuple(name for name in names if name not in served.names))
        expander = partial(_expander, corpora, own[1])
        models.append(model := Model(service, members, served, own, recorder, expander))
        if (descriptor := own[1].updates_fd) is not None:
            model.versions.listeners.append(partial(report_update, descriptor, model.name))
    return Models(models)


# Corpora reach the stages through two hooks: one encodes passages, one expands a prompt.
def _corpora_of(
    shared: SharedCorpora, settings: RouterSettings, model: ServedModel, dispatcher: Dispatcher
) -> Corpora:
    return Corpora(shared, model, PassageEncoder(dispatcher, settings, model.layers))


def _expander(
    shared: SharedCorpora, settings: RouterSettings, model: ServedModel, dispatcher: Dispatcher
) -> ExpandPrompt:
    return partial(expand_prompt, _corpora_of(shared, settings, model, dispatcher))


@asynccontextmanager
async def _open_corpora(
    shared: SharedCorpora, model: Model, settings: RouterSettings
) -> AsyncIterator[Corpora]:
    with model.versions.using(await model.version_for("", resumes=False)) as router:
        yield _corpora_of(shared, settings, router.model, router.dispatcher)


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
        members: Membership,
        models: Models,
        gate: RequestGate,
        waits_for_peers: bool,
    ) -> None:
        self._service, self._members, self._models, self._gate = service, members, models, gate
        self._waits_for_peers = waits_for_peers
        self.failure: StartupError | None = None

    async def load_modules(self, model: Model) -> None:
        """Only workers can tell that one of --lora-modules is bad. The router then stops."""
        try:
            await model.adapters.load_modules()
        except StartupError as error:
            self.failure = error
            self._service.stop_requested.set()

    def is_ready(self) -> bool:
        """One model is enough, or a model without workers would take the others down with it."""
        ready = [model.is_ready for model in self._models]
        # --wait-for-peers delays only the first readiness, and not that after a peer is lost.
        if self._waits_for_peers and self._members.all_peers_are_ready():
            self._waits_for_peers = any(model.adapters.problem for model in self._models)
        return self._service.state == "ready" and any(ready) and not self._waits_for_peers

    def describe(self, status: WorkerStatus) -> None:
        status.MergeFrom(self._models.first.pool.model)
        status.active_requests = self._gate.open_calls
        queues = [model.dispatcher.admission for model in self._models]
        status.queued_requests = sum(queue.queued for queue in queues)
        status.queued_tokens = sum(queue.queued_tokens for queue in queues)
        problems = [problem for model in self._models for problem in model.problems]
        status.problem = "; ".join(filter(None, (self._gate.tenants.problem, *problems)))

    def cached_blocks(self) -> Collection[bytes]:
        return ()
