"""The public surface, as lines of `SUBJECT: FACT`.

A fact that begins with "requires" is asked of the user, so it may go but may not come. Any other is
offered to the user, so it may come but may not go.
"""

import asyncio
import dataclasses
import inspect
import json
import typing

import typer
import yaml

import kvrelay
from kvrelay_cli.main import make_app
from tests.chart.rendering import CHART, render
from tests.cluster.scraping import scrape
from tests.released.stored import CORPUS


def recorded(release, kind):
    return set((release / "names" / f"{kind}.txt").read_text().splitlines())


def broken(released, now):
    """What would stop a program that was written against `released`."""

    def demands(lines):
        return {line for line in lines if ": requires " in line}

    subjects = {line.partition(": ")[0] for line in released}
    gone = released - demands(released) - now
    added = {line for line in demands(now) - released if line.partition(": ")[0] in subjects}
    return sorted([*(f"gone: {line}" for line in gone), *(f"new: {line}" for line in added)])


# The SDK

_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def function_names(subject, function):
    yield f"{subject}: is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    for place, own in enumerate(inspect.signature(function).parameters.values(), 1):
        if own.kind is own.VAR_KEYWORD:
            (options,) = typing.get_args(own.annotation)  # Unpack[a TypedDict]
            yield from (f"{subject}: takes {name}=" for name in typing.get_type_hints(options))
        elif own.kind is not own.VAR_POSITIONAL:
            if own.kind is not own.POSITIONAL_ONLY:
                yield f"{subject}: takes {own.name}="
            if own.kind is not own.KEYWORD_ONLY:
                yield f"{subject}: takes {own.name} in place {place}"
            if own.default is own.empty:
                yield f"{subject}: requires {own.name}"
            else:
                yield f"{subject}: has default {own.name}={own.default!r}"


def _member_names(subject, owner):
    for name in dir(owner):
        if name in _PROTOCOLS or not (name.startswith("_") or hasattr(Exception, name)):
            yield f"{subject}: has {name}"
            member = getattr(owner, name)
            if isinstance(member, bool):
                yield f"{subject}.{name}: is {member}"
            elif inspect.isroutine(member) and name not in _PROTOCOLS:
                yield from function_names(f"{subject}.{name}", member)


def _class_names(subject, kind):
    if typing.is_typeddict(kind):
        yield from (f"{subject}: has {name}" for name in typing.get_type_hints(kind))
        yield from (f"{subject}: requires {name}" for name in kind.__required_keys__)
        return
    bases = (base.__name__ for base in kind.__mro__[1:])
    yield from (f"{subject}: extends {name}" for name in bases if name in kvrelay.__all__)
    if inspect.isfunction(kind.__init__):
        yield from function_names(subject, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{subject}: has {field.name}" for field in dataclasses.fields(kind))
        yield from _member_names(subject, kind)
    elif issubclass(kind, Exception):
        yield from _member_names(subject, kind("a message"))


async def _client_names():
    """A client connects only when it is called."""
    with kvrelay.Client() as blocking:
        async with kvrelay.AsyncClient() as awaited:
            owners = {f"kvrelay.{type(client).__name__}": client for client in (blocking, awaited)}
            owners |= {f"{subject}.corpus": client.corpus for subject, client in owners.items()}
            return {line for each in owners.items() for line in _member_names(*each)}


def sdk_names():
    found = asyncio.run(_client_names())
    for name in kvrelay.__all__:
        found.add(f"kvrelay: has {name}")
        if inspect.isclass(value := getattr(kvrelay, name)):
            found.update(_class_names(f"kvrelay.{name}", value))
    return found


# The command line

# Scripts rely on where things are and what is served. Other defaults are tuning, and may change.
_FIXED_DEFAULTS = ("model", "host", "port", "grpc_port", "target", "base_url")


def _parameter_names(subject, own, place):
    is_argument = own.param_type_name == "argument"
    spellings = [f"argument {place}"] if is_argument else [*own.opts, *own.secondary_opts]
    name = spellings[0]
    value = "" if is_argument or own.is_flag else " VALUE"
    yield from (f"{subject}: takes {spelling}{value}" for spelling in spellings)
    if own.multiple or own.nargs == -1:
        yield f"{subject}: takes {name} several times"
    if own.envvar:
        yield f"{subject}: reads {name} from {own.envvar}"
    if own.required:
        yield f"{subject}: requires {name}"
    if own.name in _FIXED_DEFAULTS and own.default is not None:
        yield f"{subject}: has default {name} {own.default}"
    yield from (
        f"{subject}: takes {name} {word}" for word in _words(own.type_descriptor.annotation)
    )


def _words(annotation):
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return parts
    return [word for part in parts for word in _words(part)]


def _command_names(subject, command):
    yield f"{subject}: is a command"
    arguments = 0
    for own in command.params:
        arguments += own.param_type_name == "argument"
        if not own.hidden:
            yield from _parameter_names(subject, own, arguments)
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command_names(f"{subject} {name}", inner)


def command_line():
    return typer.main.get_command(make_app())


def command_names(command):
    return set(_command_names("kvrelay", command))


# HTTP

_OPTIONS = {
    "model": "tiny",
    "n": 2,
    "max_tokens": 4,
    "min_tokens": 1,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "logit_bias": {"9": 1},
    "seed": 1,
    "stop": ["never"],
    "stop_token_ids": [5],
    "ignore_eos": True,
    "suppress_tokens": [6],
    "cache_salt": "routes",
    "truncate_prompt_tokens": 200,
    "return_token_ids": True,
    "user": "someone",
    "metadata": {"any": "thing"},
    "store": False,
}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TEXT = {"prompt": "Every option at once. " * 12}
_CHAT = {"messages": [{"role": "user", "content": "Is the library closed?"}]}
_COMPLETION_OPTIONS = _TEXT | _OPTIONS | {"logprobs": 2, "echo": True}
_CHAT_OPTIONS = _CHAT | _OPTIONS | {"logprobs": True, "top_logprobs": 2}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": _NO_ARGUMENTS}}],
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"any": "thing"},
    "max_completion_tokens": 2,
}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2]}}}
_REQUESTS = {
    "POST /v1/completions": _COMPLETION_OPTIONS,
    "POST /v1/completions (streamed)": _COMPLETION_OPTIONS | _STREAM,
    "POST /v1/completions (several prompts)": {"prompt": [[1, 2], [3]], "max_tokens": 1},
    "POST /v1/completions (choice)": _TEXT | {"structured_outputs": {"choice": ["a", "b"]}},
    "POST /v1/completions (invalid)": _TEXT | {"temperature": -1},
    "POST /v1/chat/completions": _CHAT_OPTIONS,
    "POST /v1/chat/completions (streamed)": _CHAT_OPTIONS | _STREAM,
    "POST /v1/chat/completions (tools)": _CHAT | _TOOLS,
    "POST /v1/chat/completions (schema)": _CHAT | {"response_format": _SCHEMA, "max_tokens": 4},
    "POST /v1/chat/completions (corpus)": _CHAT | {"corpus": {"name": CORPUS}, "max_tokens": 1},
    "GET /v1/models": None,
    "GET /v1/models/tiny": None,
    "GET /v1/models/another": None,
    "GET /health": None,
    "GET /ready": None,
    "GET /kvrelay/v1/cluster": None,
    "GET /kvrelay/v1/requests?order=slowest": None,
    "GET /metrics": None,
    "GET /": None,
}
# Objects whose keys are data, and lists whose contents depend on which requests came before.
_OPAQUE = (".counters", ".logprobs.top_logprobs[]", ".transfers")


def _paths(value, path=""):
    yield path
    if isinstance(value, dict) and not path.endswith(_OPAQUE):
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}")
    elif isinstance(value, list) and not path.endswith(_OPAQUE):
        for inner in value:
            yield from _paths(inner, f"{path}[]")


def _documents(kind, text):
    if kind == "text/event-stream":
        events = (line.removeprefix("data: ") for line in text.splitlines())
        return [json.loads(event) for event in events if event.startswith("{")]
    return [json.loads(text)] if kind == "application/json" else []


def route_names(cluster):
    """Each route is called with every option that it takes. An unknown one would be refused."""
    found = set()
    for subject, body in _REQUESTS.items():
        method, path = subject.split()[:2]
        response = cluster.http(path, body, {"Content-Type": "application/json"}, method)
        kind = response.getheader("content-type").partition(";")[0]
        found.add(f"{subject}: answers {response.status} in {kind}")
        for document in _documents(kind, response.text):
            found.update(f"{subject}: gives {path}" for path in _paths(document) if path)
    return found


# Metrics

# Labels whose values are words that a query may spell out.
_ENUMERATED = ("role", "cause", "tier", "state", "stage", "le")


def metric_names(cluster):
    """The cluster must have replied, since some metrics have no sample until then."""
    cluster.client.generate("Every metric has a sample now. " * 9, max_tokens=2)
    cluster.wait_until_idle()
    found = set()
    for family in scrape(cluster).families:
        for sample in family.samples:
            found.add(f"{sample.name}: is of type {family.type}")
            for label, value in sample.labels.items():
                found.add(f"{sample.name}: has {label}" + f"={value}" * (label in _ENUMERATED))
    return found


# Helm


def _value_names(subject, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    kinds = schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        yield f"{subject}: takes type {kind}"
    yield from (f"{subject}: takes {json.dumps(value)}" for value in schema.get("enum", ()))
    for alternative in schema.get("anyOf", ()):
        yield from _value_names(subject, alternative, definitions)
    for name, inner in schema.get("properties", {}).items():
        yield from _value_names(f"{subject}.{name}", inner, definitions)


def chart_schema():
    return json.loads((CHART / "values.schema.json").read_text())


def helm_names(release, schema):
    """What the schema takes, and the objects that the release's own files of values make."""
    found = set(_value_names("Values", schema, schema["definitions"]))
    for path in release.glob("values*.yaml"):
        objects = render(yaml.safe_load(path.read_text()))
        found.update(f"{path.name}: makes {o['kind']} {o['metadata']['name']}" for o in objects)
    return found
