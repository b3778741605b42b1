import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from common.machine.collector import collect_as_usual, collect_rarely

# gRPC reads these when it is imported. Its fork handlers are off because tests start processes
# while channels are open.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools" / "bin")
# Without cached bytecode, hundreds of processes would each compile every module again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A developer's own settings must not reach the commands under test.
for _name in [name for name in os.environ if name.startswith("KVRELAY_")]:
    del os.environ[_name]
# A shell's background job ignores Ctrl-C, and so would every command under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# `--backend auto` would choose a GPU where there is one, and most tests are of the native ops.
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"

pytest_plugins = ["tests.scheduling"]
pytest.register_assert_rewrite(
    "tests.cluster.harness", "tests.cluster.corpus_checks", "tests.cluster.one_process"
)

# The same examples on every run, however slow the machine is. `make fuzz` draws new ones.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    stateful_step_count=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("fuzz", settings.get_profile("repeatable"), derandomize=False)
settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off torch, transformers and all else that the tests import."""
    collect_rarely()
    try:
        return (yield)
    finally:
        collect_as_usual()


@pytest.fixture(scope="session", autouse=True)
def _examples_ignore_imports():
    """Hypothesis also draws the literals of whichever modules earlier tests happened to import."""
    with pytest.MonkeyPatch.context() as patch:
        if settings().derandomize:
            patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(scope="session")
def program():
    """Finds a program. Without it the test is skipped, or under CI=true fails."""

    def find(name):
        if path := shutil.which(name):
            return path
        reason = f"{name} is not on PATH; scripts/fetch-programs gets it"
        return pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)

    return find
