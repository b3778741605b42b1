"""A request's tools, checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from common.api.limits import MAX_TOOLS, check_tool_count
from kvrelay.protocol.logprobs import PROCESSED_LOGPROBS
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.checks import check_size, read_object, require

_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_MODES = ("auto", "none", "required")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any] | None
    strict: bool

    def for_template(self) -> dict[str, Any]:
        """As OpenAI writes it, which is what templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """What `tools`, `tool_choice` and `parallel_tool_calls` come to."""

    shown: list[Tool]  # described in the prompt
    callable: list[Tool]  # those that the reply may call
    is_required: bool = False
    is_parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        """A model that is left alone may call nothing, or any tool that it is shown."""
        is_narrowed = 0 < len(self.callable) < len(self.shown)
        return self.is_required or is_narrowed or any(tool.strict for tool in self.callable)


def read_tools(requested: Sequence[pb.Tool]) -> list[Tool]:
    check_tool_count(len(requested))
    check_size(sum(len(tool.description) + len(tool.parameters) for tool in requested), "tools")
    tools: dict[str, Tool] = {}
    for tool in requested:
        rule = f"need names of 1 to 128 letters, digits or _.:- and one is {tool.name[:140]!r}"
        require(_NAME.fullmatch(tool.name), "tools", rule)
        require(tool.name not in tools, "tools", f"has two called {tool.name}")
        schema = None
        if tool.parameters:
            schema = read_object(tool.parameters, "tools", f"the schema of {tool.name}")
            rule = f"take their arguments as an object, but the schema of {tool.name} is not of one"
            require(schema.get("type", "object") == "object", "tools", rule)
        tools[tool.name] = Tool(tool.name, tool.description, schema, tool.strict)
    return list(tools.values())


def read_tool_use(request: pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest) -> ToolUse:
    use = _choose(read_tools(request.tools), request.tool_choice)
    if isinstance(request, pb.TokenizeRequest) or (
        isinstance(request, pb.ScoreRequest)
        and request.sampling.logprobs_mode != PROCESSED_LOGPROBS
    ):
        return ToolUse(use.shown, [])  # only the prompt counts
    is_single = request.HasField("parallel_tool_calls") and not request.parallel_tool_calls
    return replace(use, is_parallel=False) if is_single else use


def _choose(tools: list[Tool], choice: pb.ToolChoice) -> ToolUse:
    if choice.allowed:
        can_narrow = not choice.HasField("name") and choice.mode != "none"
        require(can_narrow, "tool_choice", "with allowed tools needs the mode auto or required")
    if choice.HasField("name"):
        return ToolUse(tools, _named(tools, [choice.name]), is_required=True, is_parallel=False)
    mode = choice.mode if choice.HasField("mode") else "auto"
    require(mode in _MODES, "tool_choice", f"must be {', '.join(_MODES)} or a tool")
    require(tools or mode != "required", "tool_choice", "requires a call, but there are no tools")
    if mode == "none":  # a model that is shown tools may call them whatever it is told
        return ToolUse([], [])
    allowed = _named(tools, choice.allowed) if choice.allowed else tools
    return ToolUse(tools, allowed, mode == "required")


def _named(tools: list[Tool], names: Sequence[str]) -> list[Tool]:
    require(len(names) <= MAX_TOOLS, "tool_choice", f"may allow at most {MAX_TOOLS} tools")
    wanted = set(names)
    for name in sorted(wanted.difference(tool.name for tool in tools)):
        require(False, "tool_choice", f"names {name[:140]!r}, which is not among the tools")
    return [tool for tool in tools if tool.name in wanted]
