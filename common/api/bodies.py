"""What the JSON bodies of all routes have in common: strict types, and errors that name a field."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from kvrelay import InvalidRequestError


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class JsonBody(Strict):
    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """A field that is null counts as left out."""
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _validation_error(error) from None


def _validation_error(error: ValidationError) -> InvalidRequestError:
    # Of a union's alternatives, the one that got furthest is the one that was meant.
    # An unsupported key says more than the lack of the key that it stands in for.
    problem = max(
        error.errors(include_input=False),
        key=lambda problem: (len(problem["loc"]), problem["type"] == "extra_forbidden"),
    )
    field = str(problem["loc"][0])[:100]
    steps = [str(step)[:100] for step in problem["loc"] if step != "str" and "[" not in str(step)]
    if problem["type"] == "extra_forbidden":
        return InvalidRequestError(f"{'.'.join(steps)} is not supported", field)
    return InvalidRequestError(f"{'.'.join(steps)}: {problem['msg']}", field)
