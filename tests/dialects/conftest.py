"""One cluster for all of these tests: two routers that share a Redis, and three tenants."""

from types import SimpleNamespace

import pytest
from tokenizers import AddedToken

from tests.cluster.harness import Launcher
from tests.dialects.site import CONTEXT, KEYS, SHORT_CONTEXT, TEMPLATE, keyed_router


@pytest.fixture(scope="session")
def shared_dialect_site(tmp_path_factory, program):
    from tests.tiny_models import byte_tokenizer, save_tiny_llama

    folder = tmp_path_factory.mktemp("dialects")
    model = save_tiny_llama(folder / "model", vocab_size=272, max_position_embeddings=CONTEXT)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in ("<think>", "</think>")])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    (folder / "keys").write_text(KEYS)
    with Launcher(folder, tmp_path_factory.getbasetemp() / "packed", model) as launch:
        url = launch.redis(program("redis-server"))
        launch.service("store", redis_url=url)
        launch.service("prefill", redis_url=url)
        launch.service("decode", redis_url=url, max_num_seqs=2)
        router = keyed_router(launch, redis_url=url, roles="fixed")
        other = keyed_router(
            launch, redis_url=url, roles="fixed", max_queued_requests=1, max_model_len=SHORT_CONTEXT
        )
        for each in (router, other):
            each.wait_until_ready(processes=5)
        yield SimpleNamespace(launch=launch, redis_url=url, router=router, other=other)


@pytest.fixture
def site(shared_dialect_site):
    yield shared_dialect_site
    shared_dialect_site.router.assert_untroubled()
    assert "Traceback" not in shared_dialect_site.other.process.log


@pytest.fixture
def router(site):
    return site.router
