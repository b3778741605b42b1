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


@pytest.fixture
def granite(tmp_path, tmp_path_factory):
    """One for each test, since `serve` waits ever longer to restart a worker that keeps dying."""
    with Launcher(tmp_path, tmp_path_factory.getbasetemp() / "packed", AGENT_MODEL) as launch:
        memory = dict.fromkeys(("kv_cache_memory", "store_memory"), "512MiB")
        # With fixed roles a reply is always on the decode worker, which is the one that is killed.
        cluster = launch.serve(served_model_name=None, roles="fixed", **memory)
        yield cluster.wait_until_ready(processes=4)
        cluster.wait_until_ready(processes=4).wait_until_idle()
        assert "Traceback" not in cluster.process.log
