"""Reads a tool's JSON Schema, for formats whose arguments are not written as JSON."""

from typing import Any

Schema = dict[str, Any]

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Keywords that say nothing of which values are valid.
_NOTES = ("title", "description", "default", "examples", "$defs", "definitions")
# A schema with more alternatives or keywords is not opened, so that none takes long to read.
_MAX_STEPS, _MAX_KEYWORDS = 256, 64


def type_of(value: object) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _merged(outer: Schema, inner: object) -> Schema | None:
    """One schema that says what both do, or None if that would take more than joining them."""
    if not isinstance(inner, dict) or len(outer) + len(inner) > _MAX_KEYWORDS:
        return outer if inner is True else None
    shared = (key for key in outer.keys() & inner.keys() if key not in _NOTES)
    return outer | inner if all(outer[key] == inner[key] for key in shared) else None


def _expanded(schema: Schema, root: Schema) -> list[Schema] | None:
    """The alternatives of one reference or union in the schema. None if it has none to open."""
    for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
        inner = [_target(schema[keyword], root)] if keyword == "$ref" in schema else None
        inner = inner or schema.get(keyword)
        if not isinstance(inner, list) or not 0 < len(inner) <= _MAX_STEPS:
            continue
        outer = {key: value for key, value in schema.items() if key != keyword}
        merged = [_merged(outer, each) for each in inner]
        if None not in merged and (keyword != "allOf" or len(inner) == 1):
            return [each for each in merged if each is not None]
    return None


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The schema as a union of simple ones. A keyword that cannot be opened stays in them."""
    waiting, simple = [schema if isinstance(schema, dict) else {}], list[Schema]()
    steps = 0
    while waiting:
        if (expanded := _expanded(each := waiting.pop(), root)) is None:
            simple.append(each)
        else:
            waiting += reversed(expanded)
            if (steps := steps + len(expanded)) > _MAX_STEPS:
                return [{"anyOf": [schema]}]
    return simple


def constants(schema: Schema) -> list[Any] | None:
    """The only values that a simple schema allows, if it lists them."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return None
    types = {"number" if kind == "integer" else kind for kind in declared_types(schema)}
    return [value for value in listed if type_of(value) in types]


def declared_types(schema: Schema) -> list[str]:
    declared = schema.get("type")
    listed = declared if isinstance(declared, list) else [declared]
    return [kind for kind in (*ALL_TYPES, "integer") if kind in listed] or list(ALL_TYPES)


def properties(schema: Schema) -> Schema:
    declared = schema.get("properties")
    return declared if isinstance(declared, dict) else {}


def argument_schemas(parameters: Schema, key: str) -> list[Schema]:
    """The simple schemas of which an argument must fit one."""
    objects = alternatives(parameters, parameters)
    declared = [properties(each)[key] for each in objects if key in properties(each)]
    declared = declared or [each.get("additionalProperties") for each in objects]
    return alternatives({"anyOf": [each or {} for each in declared]}, parameters)


def possible_types(schemas: list[Schema]) -> set[str]:
    """An integer is a number here."""
    types: set[str] = set()
    for schema in schemas:
        values = constants(schema)
        types.update(declared_types(schema) if values is None else map(type_of, values))
    return {"number" if kind == "integer" else kind for kind in types}
