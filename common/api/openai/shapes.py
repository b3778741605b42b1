"""The types of the fields that `set_field` reads, each with its JSON Schema for /openapi.json.

pydantic passes these values on unchecked, since checking them twice would only cost time.
"""

from typing import Annotated, Any, Literal

from pydantic import WithJsonSchema

from kvrelay.protocol.logprobs import PROCESSED_LOGPROBS, RAW_LOGPROBS
from kvrelay.v1.inference_pb2 import CorpusOptions

Schema = dict[str, Any]

_TEXT, _FLAG, _OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}


def _object(*required: str, **properties: Schema) -> Schema:
    return _OBJECT | {"properties": properties} | ({"required": list(required)} if required else {})


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _one_of(*words: str) -> Schema:
    return _TEXT | {"enum": list(words)}


def _function(**more: Schema) -> Schema:
    function = _object("name", name=_TEXT, **more)
    return _object("function", type=_one_of("function"), function=function)


_IMAGE = _object("url", url=_TEXT | {"format": "uri"}, detail=_one_of("auto", "low", "high"))
_PART = _any_of(
    _object("type", "text", type=_one_of("text"), text=_TEXT),
    _object("type", "refusal", type=_one_of("refusal"), refusal=_TEXT),
    _object("type", "image_url", type=_one_of("image_url"), image_url=_any_of(_IMAGE, _TEXT)),
)
_CALL = _function(arguments=_TEXT | {"contentMediaType": "application/json"})
_CALL["properties"]["id"] = _TEXT
_MESSAGE = _object(
    "role",
    role=_TEXT | {"examples": ["system", "developer", "user", "assistant", "tool"]},
    content=_any_of(_TEXT, _list(_PART), {"type": "null"}),
    name=_TEXT,
    reasoning=_TEXT,
    tool_calls=_list(_CALL),
    tool_call_id=_TEXT,
)
_TOOL = _function(description=_TEXT, parameters=_OBJECT, strict=_FLAG)
_ALLOWED = _object("tools", mode=_one_of("auto", "required"), tools=_list(_function()))
_TOOL_CHOICE = _any_of(
    _one_of("auto", "none", "required"),
    _function(),
    _object("type", "allowed_tools", type=_one_of("allowed_tools"), allowed_tools=_ALLOWED),
)
_STRUCTURED_OUTPUTS = _object(
    json=_any_of(_OBJECT, _TEXT),
    json_object=_FLAG,
    regex=_TEXT,
    choice=_list(_TEXT),
    grammar=_TEXT | {"description": "GBNF or Lark."},
    strict=_FLAG,
)
_IDS = _list({"type": "integer"})


def _corpus_options() -> Schema:
    """Follows the proto, whose fields are this object's keys."""
    properties = {}
    for field in CorpusOptions.DESCRIPTOR.fields:
        kinds = {
            field.TYPE_STRING: "string",
            field.TYPE_BOOL: "boolean",
            field.TYPE_INT32: "integer",
        }
        value = {"type": kinds.get(field.type, "number")}
        properties[field.name] = _list(value) if field.is_repeated else value
    return _object("name", **properties)


Prompt = Annotated[str | list[Any], WithJsonSchema(_any_of(_TEXT, _IDS, _list(_TEXT), _list(_IDS)))]
Messages = Annotated[list[Any], WithJsonSchema(_list(_MESSAGE))]
Documents = Annotated[list[Any], WithJsonSchema(_list(_object(title=_TEXT, text=_TEXT)))]
Tools = Annotated[Any, WithJsonSchema(_list(_TOOL))]
ToolChoice = Annotated[Any, WithJsonSchema(_TOOL_CHOICE)]
StructuredOutputs = Annotated[Any, WithJsonSchema(_STRUCTURED_OUTPUTS)]
LogitBias = Annotated[Any, WithJsonSchema(_OBJECT | {"additionalProperties": {"type": "number"}})]
Corpus = Annotated[Any, WithJsonSchema(_any_of(_TEXT, _corpus_options()))]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
LogprobsMode = Annotated[str, WithJsonSchema(_one_of(RAW_LOGPROBS, PROCESSED_LOGPROBS))]
