"""Which tests share one of pytest's workers under `--dist loadgroup`, and which begin first."""

import pytest

# Begun first, so that no worker is left alone with a long file at the end. A file belongs here if
# it takes over half a minute; `pytest --durations` shows that.
_LONGEST_FIRST = (
    "tests/chaos/",
    "default-model",
    "tests/cluster/test_sharding.py",
    "tests/cluster/test_overload.py",
    "tests/cluster/test_frozen.py",
    "tests/cluster/test_membership.py",
    "tests/cluster/test_drain.py",
    "tests/cluster/test_failover.py",
    "tests/cluster/test_reproducible.py",
    "tests/cluster/test_cli.py",
    "tests/dialects/",
    "tests/cluster/",
    "tests/released/",
    "tests/gpu/",
)


def _group(item):
    """Tests that share an expensive fixture, which only the worker that runs them then builds."""
    if "shared_dialect_site" in item.fixturenames:
        return "tests/dialects/"
    return "default-model" if "real_cluster" in item.fixturenames else item.nodeid.split("::")[0]


def _rank(item):
    ranks = (rank for rank, start in enumerate(_LONGEST_FIRST) if _group(item).startswith(start))
    return next(ranks, len(_LONGEST_FIRST))


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in this same hook
def pytest_collection_modifyitems(config, items):
    if config.getoption("loadgroup", False):
        items.sort(key=_rank)
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group(item)))
