"""Where a worker's quantisation is shown."""

from rich.console import Console

from kvrelay.protocol.json_forms import read_status
from kvrelay.v1.cluster_pb2 import StatusResponse, WorkerStatus
from kvrelay_cli.status import _render, _Snapshot
from router_svc.cluster.mismatches import name_mismatches


def worker(role, quantization):
    return WorkerStatus(
        id=role, role=role, model="m", quantization=quantization, system_fingerprint=quantization
    )


def table_of(*workers):
    console = Console(width=200)
    with console.capture() as screen:
        console.print(_render(_Snapshot(read_status(StatusResponse(workers=workers)), 0)))
    return screen.get()


def test_the_table_has_a_column_for_it_only_if_some_worker_is_quantised():
    _, header, prefill, decode = table_of(
        worker("prefill", ""), worker("decode", "Q4_K, Q6_K")
    ).splitlines()
    column = header.index("quantization")
    assert (prefill[column:].strip(), decode[column:].strip()) == ("", "Q4_K, Q6_K")
    assert "quantization" not in table_of(worker("decode", ""))


def test_a_worker_that_is_quantised_otherwise_is_told_so():
    workers = [worker("prefill", "Q8_0"), worker("decode", "Q4_0")]
    name_mismatches(workers, WorkerStatus(model="m"))
    problems = [each.problem for each in workers]
    assert problems == ["shares no blocks with decode: different quantization", ""]
