"""Chooses among GGUF files by their names, as llama.cpp does. Names are paths with slashes."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from common.machine.errors import StartupError

_SPLIT = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")


def part_names(name: str) -> list[str]:
    """Every part of the split model that this file belongs to, or else just the file."""
    if not (split := _SPLIT.fullmatch(name)) or not 0 < int(split[2]) <= int(split[3]):
        return [name]
    return [f"{split[1]}-{part + 1:05}-of-{split[3]}.gguf" for part in range(int(split[3]))]


def model_names(names: Iterable[str]) -> list[str]:
    """One name for each model among these files: that of its first part."""
    files = (PurePosixPath(name) for name in names if name.endswith(".gguf"))
    models = (path for path in files if not any(word in path.name for word in _COMPANIONS))
    return sorted({part_names(str(path))[0] for path in models})


def _tagged(models: list[str], tag: str) -> list[str]:
    """A tag matches a whole word, so that F16 does not match BF16. A file's name is a tag too."""
    word = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return [tag] if tag in models else list(filter(word.search, models))


def choose_model(place: str, names: Iterable[str], tag: str) -> str:
    """`place` is the folder or repository that has these files. `tag` may be empty."""
    if not (models := model_names(names)):
        raise StartupError(f"{place} has no GGUF model; leave out :{tag}")
    if tag:
        found = _tagged(models, tag)
    else:
        found = next(filter(None, (_tagged(models, own) for own in _DEFAULT_TAGS)), models)
    if len(found) == 1:
        return found[0]
    problem = "several GGUF models" if found else "no GGUF model"
    raise StartupError(
        f"{place} has {problem}{f' for :{tag}' if tag else ''}; give {place}:TYPE or {place}:FILE "
        f"for one of these: {', '.join(found or models)}"
    )


def _words(name: str) -> list[str]:
    stem = split[1] if (split := _SPLIT.fullmatch(name)) else name.removesuffix(".gguf")
    return [word for word in re.split(r"[-.]", PurePosixPath(stem).name.upper()) if word]


def _bits(words: list[str]) -> int:
    digits = re.search(r"\d+", "".join(words[-1:]))
    return int(digits[0]) if digits else 0


def projector_names(model: str, names: Iterable[str]) -> list[str]:
    """The mmproj files in the model's folder or the one above it, the likeliest first."""
    folder, own = PurePosixPath(model).parent, _words(model)

    def distance(path: PurePosixPath) -> tuple[object, ...]:
        words = _words(path.name)
        shared = len(set(words[:-1]) & set(own[:-1]))
        other_type = words[-1:] != own[-1:]
        return path.parent != folder, -shared, other_type, abs(_bits(words) - _bits(own)), path

    files = (PurePosixPath(name) for name in names if name.endswith(".gguf"))
    near = (path for path in files if path.parent in (folder, folder.parent))
    return list(map(str, sorted((path for path in near if "mmproj" in path.name), key=distance)))
