"""Updates under faults: the cluster goes round a few versions of its weights."""

import asyncio
from contextlib import suppress

import kvrelay
from tests.chaos.fleet import until
from tests.tiny_checkpoints import save_trained

UPDATE = "update"


class Updates:
    def __init__(self, model, folder, versions):
        trained = [save_trained(model, folder / str(seed), seed) for seed in range(1, versions)]
        self._paths, self.versions, self._changing = [model, *trained], versions, asyncio.Lock()
        self._fingerprints = {}  # the workers', by the version's place in the round
        self._begun = self.finished = 0

    @property
    def fingerprint(self):
        return self._fingerprints[self.finished % self.versions]

    def allows(self, system_fingerprint, finished_before):
        """Whether a request could get it, if so many updates had returned when it was sent."""
        possible = {number % self.versions for number in range(finished_before, self._begun + 1)}
        known = [self._fingerprints.get(place, "") for place in possible]
        return system_fingerprint.startswith(tuple(known))

    async def move_on(self, client):
        if not self._begun:
            (model,) = (await client.status())["models"]
            self._note(model["system_fingerprints"])
        self._begun += 1

        async def update():
            with suppress(kvrelay.UnavailableError):  # both decode workers may be down
                try:
                    return await client.update_weights(self._paths[self._begun % self.versions])
                except kvrelay.ServerError as error:
                    assert "has not confirmed" in str(error)  # the other router is frozen

        result = await until(update, "the update", 120)
        if self._begun < self.versions:
            self._note(result.system_fingerprints)
        self.finished = self._begun

    def _note(self, system_fingerprints):
        (only,) = system_fingerprints
        self._fingerprints[self._begun] = only.partition("-")[0]

    async def change(self, router):
        async with self._changing, kvrelay.AsyncClient(router.address, timeout=120) as client:
            await self.move_on(client)
