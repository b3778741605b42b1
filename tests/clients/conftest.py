import os

import pytest

from tests.cluster.harness import HOST, Launcher

AGENT_MODEL = "ibm-granite/granite-4.0-350m"

# The packages read these as they are imported. Nothing of a test may leave the machine.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "no_proxy": ",".join(filter(None, (HOST, os.environ.get("no_proxy")))),
}


@pytest.fixture(scope="session")
def shared_granite(tmp_path_factory):
    folder, packed = tmp_path_factory.mktemp("granite"), tmp_path_factory.getbasetemp() / "packed"
    with Launcher(folder, packed, AGENT_MODEL) as launch:
        memory = dict.fromkeys(("kv_cache_memory", "store_memory"), "512MiB")
        # With fixed roles a reply is always on the decode worker, which is the one that is killed.
        yield launch.serve(served_model_name=None, roles="fixed", **memory)


@pytest.fixture
def granite(shared_granite):
    yield shared_granite.wait_until_ready(processes=4)
    shared_granite.wait_until_ready(processes=4).wait_until_idle()
    assert "Traceback" not in shared_granite.process.log
