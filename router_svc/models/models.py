"""The models behind one router. `model` picks one, and each has a queue of its own."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Protocol
from weakref import WeakValueDictionary

import kvrelay
from common.cluster.adapter_paths import check_adapter_name
from common.machine.errors import StartupError
from kvrelay.v1.cluster_pb2 import AdapterStatus, StatusResponse
from kvrelay.v1.inference_pb2 import VerifyRequest, VerifyResponse
from router_svc.cluster.mismatches import name_mismatches
from router_svc.models.model import Model
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.served_model import fingerprint_parts
from router_svc.router import Router
from router_svc.verification.replay import replayed_request


class Asked(Protocol):
    """A request's message or body."""

    @property
    def model(self) -> str | None: ...
    @property
    def system_fingerprint(self) -> str | None: ...


class Models:
    def __init__(self, models: Sequence[Model]) -> None:
        self._models, self.first = models, models[0]
        self._by_name = {name: model for model in models for name in model.names}
        self._has_several = len(models) > 1
        self._adapter_changes = WeakValueDictionary[str, asyncio.Lock]()  # by name
        modules = [name for model in models for name in model.adapters.unread_modules]
        if repeated := [name for name in modules if modules.count(name) > 1]:
            raise StartupError(f"--lora-modules: two models have an adapter named {repeated[0]!r}")

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def check_queue(self, tenant: str) -> None:
        """Refuses a request before its body is read, if it is known which queue it would join."""
        if not self._has_several:
            self.first.dispatcher.admission.check(tenant)

    @asynccontextmanager
    async def open(self, asked: Asked, caller: Caller, resumed: str = "") -> AsyncIterator[Router]:
        """The stages for a request, which keeps one version until the block ends.

        `resumed` is the fingerprint that a reply began on, if the request goes on with one.
        """
        fingerprint = resumed or asked.system_fingerprint or ""
        model = await self._model_for(asked.model or "", fingerprint)
        if self._has_several and not resumed:
            model.dispatcher.admission.check(caller.tenant.name)
        version = await model.version_for(fingerprint, resumes=bool(resumed))
        with model.versions.using(version) as router:
            yield router

    async def verify(self, wire: VerifyRequest, caller: Caller) -> VerifyResponse:
        """The receipt says which version it is for."""
        async with self.open(replayed := replayed_request(wire), caller) as router:
            return await router.verify(wire, replayed, caller)

    async def _model_for(self, name: str, fingerprint: str) -> Model:
        """A name that nothing has goes to the first model, whose preprocessor refuses it."""
        if model := self._by_name.get(name):
            return model
        if not name and fingerprint:
            return await self._model_with(fingerprint)
        if name and self._has_several:
            return await self._base_of(name) or self.first
        return self.first

    async def _model_with(self, fingerprint: str) -> Model:
        """One checkpoint may be served under two names, of which only one has the adapter."""
        models = [model for model in self if model.has(fingerprint)]
        models += [model for model in self if model.may_have(fingerprint)]
        _, tag, _ = fingerprint_parts(fingerprint)
        for model in models if tag and self._has_several else ():
            with suppress(kvrelay.NotFoundError):
                await model.adapters.name_of(tag)
                return model
        return next(iter(models), self.first)

    async def _base_of(self, adapter: str) -> Model | None:
        """Asks other models' workers only about a name that is new, since they may be frozen."""
        for model in self:
            if model.adapters.serves(adapter):
                await model.adapters.refresh()
                if model.adapters.serves(adapter):
                    return model
        await asyncio.gather(*(model.adapters.refresh() for model in self))
        # A reply may resume on an adapter that has been unloaded.
        knowing = [model for model in self if model.adapters.knows(adapter)]
        return max(knowing, key=lambda model: model.adapters.serves(adapter), default=None)

    def named(self, name: str, *, required: bool = False) -> Model:
        """For an admin's call. If a name is not `required`, none means the first model."""
        if required and not name and self._has_several:
            names = " or ".join(repr(model.name) for model in self)
            raise kvrelay.InvalidRequestError(f"name the model: {names}", "model")
        if name not in self._by_name:
            self.first.served.check_name(name)
        return self._by_name.get(name, self.first)

    async def load_adapter(self, name: str, path: str, base: str, in_place: bool) -> AdapterStatus:
        """An adapter that is replaced keeps its base, unless the call names one."""
        check_adapter_name(name)
        async with self._adapter_changes.setdefault(name, asyncio.Lock()):
            owner = await self._base_of(name) if self._has_several else None
            owner = owner if owner and owner.adapters.serves(name) else None
            model = self.named(base) if base or not owner else owner
            if owner and owner is not model:
                problem = f"{name!r} is an adapter of {owner.name!r}; unload it, or rename this one"
                raise kvrelay.InvalidRequestError(problem, "lora_name")
            return await model.adapters.load(name, path, in_place=in_place)

    async def unload_adapter(self, name: str) -> None:
        """Two routers may have given the name to two models at once. Both then lose it."""
        check_adapter_name(name)
        async with self._adapter_changes.setdefault(name, asyncio.Lock()):
            await asyncio.gather(*(model.adapters.refresh() for model in self))
            if not (owners := [model for model in self if model.adapters.serves(name)]):
                raise kvrelay.NotFoundError(f"the adapter {name!r} is not loaded")
            for model in owners:
                await model.adapters.unload(name)

    def describe(self, status: StatusResponse) -> None:
        behind = {worker.status.id for model in self for worker in model.workers_behind()}
        for worker in status.workers:
            if worker.id in behind and not worker.problem:
                worker.problem = "unused: it does not have the current weights"
        name_mismatches(status.workers, *(model.pool.model for model in self))
        for model in self:
            status.models.append(model.describe())
            status.adapters.extend(model.adapters.statuses())
