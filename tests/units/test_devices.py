"""Which GPUs there are, and who gets which under `serve`."""

import pytest

from common.cluster.settings import EngineSettings
from common.machine.errors import StartupError
from common.machine.gpus import gpus_for, usable_gpus
from kvrelay_cli.devices import assign_devices

PAIR = [("prefill", 0), ("decode", 0)]


def assigned(gpus, processes, prefill=None, decode=None, **engine):
    def find(backend):
        return gpus if backend in ("auto", "cuda") else ()

    backends = {"prefill": prefill, "decode": decode}
    return [
        (own.backend, environment.get("CUDA_VISIBLE_DEVICES"), own.gpu_memory_utilization)
        for own, environment in assign_devices(EngineSettings(**engine), backends, processes, find)
    ]


def test_each_worker_has_its_own_gpu_while_they_last_and_then_a_share_of_one():
    assert assigned("357", PAIR) == [("cuda", "3", 0.9), ("cuda", "5", 0.9)]
    three = assigned("01", [*PAIR, ("decode", 0)])
    assert three == [("cuda", "0", 0.45), ("cuda", "1", 0.9), ("cuda", "0", 0.45)]


def test_ranks_of_one_worker_never_share_a_gpu():
    processes = [("prefill", 0), ("decode", 0), ("decode", 1)]
    assert [gpu for _, gpu, _ in assigned("01", processes)] == ["0", "1", "0"]
    with pytest.raises(StartupError, match="2 processes needs a GPU for each, and there are 1"):
        assigned("0", processes)


def test_no_gpu_is_given_where_there_is_none_or_none_is_wanted():
    assert assigned("", PAIR) == [("auto", None, 0.9)] * 2
    assert assigned("01", PAIR, backend="native") == [("native", None, 0.9)] * 2
    assert assigned("", PAIR, decode="native")[1] == ("native", None, 0.9)


def test_two_back_ends_need_mixed_numerics():
    with pytest.raises(StartupError, match=r"cuda ops cannot feed decode on native .*--mixed"):
        assigned("0", PAIR, decode="native")
    mixed = assigned("0", PAIR, decode="native", mixed_numerics=True)
    assert mixed == [("cuda", "0", 0.9), ("native", None, 0.9)]


def test_a_gpu_with_the_cpus_numerics_feeds_the_native_ops_and_no_others():
    with pytest.raises(StartupError, match="pass --gpu-numerics cpu, or --mixed-numerics"):
        assigned("0", PAIR, prefill="native")
    exact = assigned("0", PAIR, prefill="native", gpu_numerics="cpu")
    assert exact == [("native", None, 0.9), ("cuda", "0", 0.9)]
    with pytest.raises(StartupError, match="pass --mixed-numerics"):
        assigned("0", PAIR, prefill="torch", gpu_numerics="cpu")


def test_gpus_keep_their_visible_names_and_old_ones_are_left_out():
    assert usable_gpus([(9, 0), (7, 5), (8, 6)], None).names == ("0", "2")
    assert usable_gpus([(9, 0), (9, 0)], "GPU-b2, 4").names == ("GPU-b2", "4")
    assert "capability 7.5" in usable_gpus([(7, 5)], None).problem


def test_cuda_without_a_gpu_is_refused_and_auto_goes_on(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus_for("auto") == ()
    with pytest.raises(StartupError, match="--backend cuda: CUDA_VISIBLE_DEVICES hides"):
        gpus_for("cuda")
