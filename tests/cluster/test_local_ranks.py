"""One command that runs several of a worker's ranks."""

import signal
from contextlib import ExitStack

import psutil
import pytest

from common.cluster.settings import (
    EngineSettings,
    ModelSettings,
    ServiceSettings,
    ShardSettings,
    WorkerSettings,
)
from common.machine.errors import StartupError
from common.machine.limits import memory_budget
from kvrelay_cli.ranks import plan_ranks
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    as_flags,
    bits,
    free_port,
    run,
    tokens,
    wait_for,
)


@pytest.fixture
def plan(tiny_model, tmp_path):
    def variables(gpus=(), **shards):
        engine = EngineSettings(cache_dir=str(tmp_path))
        shape = ShardSettings(pipeline_parallel_size=2, tensor_parallel_size=2, **shards)
        settings = WorkerSettings(ModelSettings(str(tiny_model)), engine, shape, samples=True)
        with ExitStack() as ports:
            service = ServiceSettings(metrics_port=9400)
            children = plan_ranks("decode", service, settings, ports, lambda _: gpus)
        return lambda name: [child.environment.get(name) for child in children]

    return variables


def test_each_rank_gets_a_gpu_and_only_the_first_the_commands_ports(plan):
    each = plan(("GPU-a", "GPU-b"), rank=2, local_ranks=2, group_address="leader:1")
    assert each("KVRELAY_RANK") == ["2", "3"]
    assert each("CUDA_VISIBLE_DEVICES") == ["GPU-a", "GPU-b"]
    assert each("KVRELAY_GPU_MEMORY_UTILIZATION") == ["0.9"] * 2
    assert each("KVRELAY_GROUP_ADDRESS") == ["leader:1"] * 2
    assert each("KVRELAY_METRICS_PORT") == ["9400", None]
    assert [port == "50051" for port in each("KVRELAY_GRPC_PORT")] == [True, False]


def test_ranks_on_cpus_share_the_memory_that_one_process_would_take(plan):
    shares = plan(local_ranks=4)("KVRELAY_KV_CACHE_MEMORY")
    assert sum(map(int, shares)) == memory_budget("auto", "", reserved=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": ("0",), "local_ranks": 2}, "needs a GPU for each, and there are 1"),
        ({"rank": 2, "local_ranks": 3}, "--local-ranks 3 from --rank 2 is outside"),
        ({"rank": 2, "local_ranks": 2}, "needs --group-address"),
    ],
)
def test_ranks_that_cannot_run_are_refused_before_any_starts(plan, settings, message):
    with pytest.raises(StartupError, match=message):
        plan(**settings)


def start(launch, port, **settings):
    shape = {"tensor_parallel_size": 2, "local_ranks": 2, "watchdog_timeout": 4} | settings
    flags = as_flags(served_model_name="tiny", kv_cache_memory="8MiB", grpc_port=port, **shape)
    return launch.start(*KVRELAY, "decode", launch.model, *flags)


def ranks_of(process):
    children = psutil.Process(process.popen.pid).children()
    ranks = [child for child in children if "decode" in child.cmdline()]
    return sorted(ranks, key=lambda child: child.environ().get("KVRELAY_RANK", ""))


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reply_has_one_processs_bits_and_outlasts_sigterm(launch, cluster, stages):
    port, prompt, options = free_port(), tokens(100), SAMPLED | {"max_tokens": 100}
    shape = {"pipeline_parallel_size": stages, "watchdog_timeout": 60}
    commands = [start(launch, port, **shape)]
    if stages == 2:
        commands.append(start(launch, free_port(), rank=2, group_address=f"{HOST}:{port}", **shape))
    router = launch.router(peers=f"{HOST}:{port}").wait_until_ready()
    ranks = [rank for command in commands for rank in ranks_of(command)]
    stream = router.client.stream(prompt, **options)
    next(stream)
    commands[-1].popen.terminate()
    *_, last = stream
    assert bits(last.reply) == bits(cluster.client.generate(prompt, **options))
    for command in commands:
        assert command.popen.wait(60) == 0, command.log
    assert len(ranks) == 2 * stages and not any(rank.is_running() for rank in ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "fault", "status", "words"),
    [
        (0, signal.SIGKILL, 1, "rank 0 was killed by signal 9"),
        (1, signal.SIGKILL, 1, "rank 1 was killed by signal 9"),
        (1, signal.SIGSTOP, 1, "the engine lost rank 1"),
        (2, signal.SIGKILL, -9, ""),
    ],
)
def test_the_loss_of_any_process_ends_them_all(launch, victim, fault, status, words):
    command = start(launch, free_port())
    wait_for(lambda: command.log.count("is ready on") == 2, "both ranks", 180)
    ranks = ranks_of(command)
    [*ranks, command.popen][victim].send_signal(fault)
    assert command.popen.wait(90) == status
    assert words in command.log, command.log
    wait_for(lambda: not any(map(is_alive, ranks)), "the ranks to end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_ranks_that_are_still_starting_stop_when_told(launch):
    command = start(launch, free_port(), pipeline_parallel_size=2)
    wait_for(lambda: "waiting for ranks" in command.log, "rank 0", 180)
    command.popen.terminate()
    assert command.popen.wait(60) == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_ranks_reason_for_not_starting_is_given_once(tiny_model, tmp_path):
    flags = as_flags(tensor_parallel_size=2, local_ranks=2, kv_cache_memory=1, cache_dir=tmp_path)
    done = run("decode", tiny_model, *flags, "--grpc-port", free_port())
    assert (done.returncode, done.stderr.count("less than one block")) == (1, 1), done.stderr
