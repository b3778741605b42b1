"""LoRA adapters under faults: two that the routers start with, and one that keeps changing."""

import asyncio
import time
from contextlib import suppress

import kvrelay
from tests.chaos.fleet import until
from tests.tiny_adapters import save_adapter

FIXED, LIVE = ("one", "two"), "live"
EVENTS = ("replace-adapter", "unload-adapter")
_VERSIONS = ("live-0", "live-1")
_TARGETS = r".*\.(k_proj|o_proj|attn\.c_proj)"  # every family has one of these
# A router that was frozen, or whose workers were, may hear of a change this late.
_STALE_SECONDS = 20


class Adapters:
    def __init__(self, model, folder):
        for seed, name in enumerate((*FIXED, *_VERSIONS)):
            save_adapter(model, folder / name, seed, target_modules=_TARGETS)
        modules = ",".join(f"{name}={folder / name}" for name in FIXED)
        self.router_flags = {"lora_modules": modules, "allowed_lora_paths": folder}
        self._folder, self._loads, self._changing = folder, 0, asyncio.Lock()
        self._absent_until = 0.0

    def may_be_absent(self, model, since):
        return model == LIVE and since < self._absent_until + _STALE_SECONDS

    async def load_next(self, client):
        """Gives the live adapter its other version."""
        self._loads += 1
        path = self._folder / _VERSIONS[self._loads % 2]

        async def load():
            with suppress(kvrelay.UnavailableError):  # both decode workers may be down
                return await client.load_lora_adapter(LIVE, path, load_inplace=True)

        await until(load, "a worker to read the adapter", 120)

    async def change(self, event, router):
        async with self._changing, kvrelay.AsyncClient(router.address, timeout=120) as client:
            if event == "replace-adapter":
                return await self.load_next(client)
            self._absent_until = float("inf")
            await client.unload_lora_adapter(LIVE)
            await asyncio.sleep(0.3)
            await self.load_next(client)
            self._absent_until = time.monotonic()
