"""Makes flags, and KVRELAY_ variables, of settings classes."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from typing import Annotated, Any, get_args

import typer

from common.cluster.settings import Flag

_LISTS = ("served_model_name", "lora_modules", "allowed_lora_paths", "allowed_model_paths")


def variable(name: str) -> str:
    return f"KVRELAY_{name.upper()}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    kind, flag = get_args(annotation)
    assert isinstance(flag, Flag)
    envvar = variable(name) if flag.has_variable else None
    shared: dict[str, Any] = {"help": flag.help, "envvar": envvar, "show_envvar": False}
    if flag.positional:
        info = typer.Argument(**shared)
    else:
        names = filter(None, (_flag(name), flag.short))
        info = typer.Option(*names, min=flag.min, max=flag.max, hidden=flag.hidden, **shared)
    default = inspect.Parameter.empty if default is MISSING else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def from_settings(
    command: Callable[..., None], *, without: Collection[str] = ()
) -> Callable[..., None]:
    """`command` takes settings objects; the result takes their fields, for typer to fill in."""
    classes = [parameter.annotation for parameter in inspect.signature(command).parameters.values()]
    groups = [[field for field in fields(kind) if field.name not in without] for kind in classes]

    def run(**values: object) -> None:
        by_group = ({field.name: values[field.name] for field in group} for group in groups)
        command(*(kind(**arguments) for kind, arguments in zip(classes, by_group, strict=True)))

    parameters = [_parameter(f.name, f.type, f.default) for group in groups for f in group]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def join_lists(arguments: list[str]) -> list[str]:
    """Joins the several values of each flag that takes a list into one, with commas.

    Such a flag may be repeated. After MODEL it may also take several words, as in vLLM: A B C.
    """
    for name in _LISTS:
        arguments = _join_values(arguments, _flag(name))
    return arguments


def _join_values(arguments: list[str], flag: str) -> list[str]:
    kept, values = [], []
    has_model = len(arguments) > 1 and not arguments[1].startswith("-")
    taking = False
    for previous, word in zip(["", *arguments], arguments, strict=False):
        taking = previous == flag or (taking and has_model and not word.startswith("-"))
        if taking or word.startswith(f"{flag}="):
            values.append(word.removeprefix(f"{flag}="))
        elif word != flag:
            kept.append(word)
    return [*kept, flag, ",".join(values)] if len(values) > 1 else arguments


def to_environment(*settings: Any) -> dict[str, str]:
    """Variables that give a child these settings. Unlike arguments, `ps` does not show them."""
    values = {
        field.name: getattr(group, field.name) for group in settings for field in fields(group)
    }
    return {variable(name): str(value) for name, value in values.items() if value is not None}
