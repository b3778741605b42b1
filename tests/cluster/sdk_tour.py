"""Makes each kind of call with nothing but the SDK, and prints what must not depend on versions."""

import asyncio
import importlib
import pkgutil
import sys

import kvrelay
import kvrelay.v1

OPTIONS = {"max_tokens": 8, "seed": 7, "logprobs": 2, "logit_bias": {9: 1.5}, "n": 2}
CHAT = [{"role": "user", "content": "Is the valve shut?"}]


def refusal(client, **options):
    try:
        client.generate("Hi", **options)
    except kvrelay.Error as error:
        return repr(error), vars(error)
    raise AssertionError(f"{options} was accepted")


def blocking(client):
    yield client.generate(CHAT, **OPTIONS).choices
    yield next(client.stream("Hi", max_tokens=10_000, seed=1, ignore_eos=True))
    yield client.score("Hi", " there").logprobs
    yield client.tokenize(CHAT)
    yield sorted((worker["role"], sorted(worker)) for worker in client.status()["workers"])
    yield client.corpus.add("tour", {"id": "valve", "text": "The valve is shut."})
    yield list(client.corpus.export("tour"))
    client.corpus.remove("tour")
    for wrong in ({"temperature": -1}, {"max_tokens": 10**8}, {"model": "another"}):
        yield refusal(client, **wrong)


async def awaited(target):
    async with kvrelay.AsyncClient(target) as client:
        return [reply.choices for reply in await client.generate_many([CHAT, "Hi"], **OPTIONS)]


if __name__ == "__main__":
    for stub in pkgutil.iter_modules(kvrelay.v1.__path__, "kvrelay.v1."):
        importlib.import_module(stub.name)
    with kvrelay.Client(sys.argv[1]) as client:
        print(*map(ascii, blocking(client)), sep="\n")
    print(ascii(asyncio.run(awaited(sys.argv[1]))))
