"""A reply's blocks on their way from a real engine to a real store."""

from collections import Counter
from types import SimpleNamespace

import grpc

from common.kv.client import hold_stored
from common.kv.transports.links import StoreLinks
from common.worker.transfers import Transfers
from decode_svc.publishing import Publisher
from kvrelay.v1.store_pb2 import Handoff
from kvrelay.v1.store_pb2_grpc import StoreStub
from tests.cluster.harness import HOST, new_salt, tokens
from tests.engine.test_engine import generate, new_job, on_a_loop, running


@on_a_loop
async def test_blocks_that_had_left_the_pages_are_counted_and_sent_later(launch, tiny_model):
    address, prompt, tasks = launch.service("store"), tokens(8 * 16 + 1), []
    async with (
        grpc.aio.insecure_channel(address) as channel,
        running(tiny_model, pages=9) as engine,
    ):
        await channel.channel_ready()
        store, counters = StoreStub(channel), Counter()
        worker = SimpleNamespace(
            engine=engine,
            transfers=Transfers(engine, StoreLinks(lambda _: channel, "auto", HOST)),
            service=SimpleNamespace(counters=counters, spawn=tasks.append),
        )
        await generate(engine, job := new_job(prompt, max_tokens=1))
        publisher = Publisher(worker, job, Handoff(store_address=address), 0)

        async def stored_after(blocks):
            publisher.offer(blocks)
            await tasks.pop()
            async with hold_stored(store, new_salt(), job.hashes) as stored:
                return stored, counters["publish_failures"]

        await generate(engine, new_job(tokens(6 * 16 + 1), max_tokens=1))  # evicts all but two
        assert await stored_after(4) == (2, 1)
        await generate(engine, new_job(prompt, max_tokens=1))
        assert await stored_after(8) == (8, 1)
