"""Calls to a worker or a store: the one place that tells a lost member from a refused request."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

import kvrelay
from common.cluster.rpc import MAX_MESSAGE_BYTES
from common.kv.client import is_own_cancellation
from kvrelay.protocol.rpc_errors import from_rpc_error
from router_svc.cluster.member import Member

T = TypeVar("T")

_STORE_TIMEOUT_SECONDS = 120.0


class MemberLostError(kvrelay.UnavailableError):
    """A worker or a store died, froze or could not be reached during a call."""

    def __init__(self, member: Member) -> None:
        super().__init__(f"{member.status.id} was lost")


@contextmanager
def supervised(member: Member, call: grpc.aio.Call, request: Message) -> Iterator[None]:
    """Wraps the reading of a call, and cancels the call when the block ends.

    Raises MemberLostError if the member is lost or falls silent, or if something else cancels the
    call. An error that the member answered with is raised as the kvrelay error that it stands for.
    """
    try:
        with member.on_silence(call.cancel):
            yield
    except asyncio.CancelledError:
        if is_own_cancellation():
            raise
        raise MemberLostError(member) from None
    except grpc.aio.AioRpcError as rpc_error:
        error = from_rpc_error(rpc_error, may_be_too_large=request.ByteSize() > MAX_MESSAGE_BYTES)
        if not isinstance(error, kvrelay.UnavailableError):
            raise error from None
        member.mark_suspect(str(error))
        raise MemberLostError(member) from None
    finally:
        call.cancel()


async def call_store(
    store: Member, method: grpc.aio.UnaryUnaryMultiCallable[Any, T], request: Any
) -> T:
    call = method(request, timeout=_STORE_TIMEOUT_SECONDS)
    with supervised(store, call, request):
        return await call
