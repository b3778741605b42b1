"""Limits on a request's lists. A body is checked against them before it is even validated."""

from kvrelay import InvalidRequestError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512


def check_message_count(count: int) -> None:
    """`count` is of a chat's messages, of all their parts, or of all their tool calls."""
    if count > MAX_MESSAGES:
        rule = f"may have at most {MAX_MESSAGES:,} entries, and as many parts and tool calls"
        raise InvalidRequestError(f"messages {rule}", "messages")


def check_tool_count(count: int) -> None:
    if count > MAX_TOOLS:
        raise InvalidRequestError(f"tools may have at most {MAX_TOOLS} entries", "tools")
