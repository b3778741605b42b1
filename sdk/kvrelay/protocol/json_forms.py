"""Values that the SDK and the HTTP routes must write in the same way."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from kvrelay.v1 import cluster_pb2, inference_pb2


def token_text(data: bytes) -> str:
    """A token's bytes as the `token` of a logprob."""
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character, which OpenAI writes like this
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def read_source(source: inference_pb2.Source) -> dict[str, Any]:
    return {name: getattr(source, name) for name in ("id", "score", "text", "start", "end")}


def read_adapter(adapter: cluster_pb2.AdapterStatus) -> dict[str, str]:
    return {field.name: getattr(adapter, field.name) for field in adapter.DESCRIPTOR.fields}


def read_status(response: cluster_pb2.StatusResponse) -> dict[str, Any]:
    """The cluster as `Client.status` and /kvrelay/v1/cluster give it."""
    status = MessageToDict(
        response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    # Counts are doubles in the proto, since protobuf's JSON would make strings of 64-bit integers.
    for worker in status["workers"]:
        worker["counters"] = {name: int(count) for name, count in worker["counters"].items()}
        for load in worker["expert_loads"]:
            load["tokens"] = [int(count) for count in load["tokens"]]
        for name in ("kv_bytes_used", "kv_bytes_total"):
            worker[name] = int(worker[name])
        for name in ("bytes_used", "bytes_total") if "adapter_cache" in worker else ():
            worker["adapter_cache"][name] = int(worker["adapter_cache"][name])
    return status
