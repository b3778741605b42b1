"""The last release knows no `corpus.recompute_ratio`. None of its processes may ignore it."""

import pytest

import kvrelay
from tests.cluster.corpus_checks import DOCUMENTS, ask
from tests.cluster.test_recompute_ratio import MENDED, PLAIN
from tests.mixed.test_rolling_upgrade import ROLES, assert_no_traceback, outcome, start_cluster

ALL_NEW = dict.fromkeys(ROLES, "new")


def cluster_with_corpus(launch, commands, old_roles):
    cluster = start_cluster(launch, commands, ALL_NEW | dict.fromkeys(old_roles, "old"))
    cluster.client.corpus.add(PLAIN["name"], DOCUMENTS)
    return cluster


def test_old_workers_give_the_reply_that_new_ones_do(launch, commands):
    new, mixed = (cluster_with_corpus(launch, commands, old) for old in ([], ["prefill", "decode"]))
    plain, mended = (outcome(ask(new.client, **corpus)) for corpus in (PLAIN, MENDED))
    assert outcome(ask(mixed.client, **PLAIN)) == plain != mended
    assert outcome(ask(mixed.client, **MENDED)) == mended
    mixed.assert_untroubled()
    assert_no_traceback(launch)


def test_an_old_router_refuses_the_option(launch, commands):
    cluster = cluster_with_corpus(launch, commands, ROLES)
    with pytest.raises(kvrelay.InvalidRequestError, match="CorpusOptions is not supported"):
        ask(cluster.client, **MENDED)
