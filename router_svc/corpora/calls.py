"""Calls to a worker or a store that fail with typed errors."""

import asyncio
from typing import Any, TypeVar

import grpc

import kvrelay
from common.kv.client import is_own_cancellation
from kvrelay._errors import from_rpc_error
from router_svc.member import Member

T = TypeVar("T")

_STORE_SECONDS = 120.0


async def answer(member: Member, call: grpc.aio.UnaryUnaryCall[Any, T]) -> T:
    """Raises typed errors: UnavailableError if the member was lost."""
    try:
        with member.unless_silent(call.cancel):
            return await call
    except asyncio.CancelledError:
        if is_own_cancellation():
            raise
        raise kvrelay.UnavailableError(f"{member.status.id} was lost") from None
    except grpc.aio.AioRpcError as error:
        if not isinstance(typed := from_rpc_error(error), kvrelay.UnavailableError):
            raise typed from None
        member.doubt(str(typed))
        raise kvrelay.UnavailableError(f"{member.status.id} was lost") from None


async def ask(store: Member, method: grpc.aio.UnaryUnaryMultiCallable[Any, T], request: Any) -> T:
    return await answer(store, method(request, timeout=_STORE_SECONDS))
