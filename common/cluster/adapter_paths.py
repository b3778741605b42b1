"""Adapters' names, and the places that adapters and new weights may be read from."""

import os
import re
from pathlib import PurePosixPath

import kvrelay
from common.machine.errors import StartupError
from kvrelay.v1.adapters_pb2 import AdapterSource

_NAME = re.compile(r"[A-Za-z0-9][\w.:@/+-]{0,255}", re.ASCII)
_PART = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"({_PART}/{_PART})(?:@({_PART}(?:/{_PART}){{0,3}}))?", re.ASCII)
_HUB_PLACE = re.compile(rf"hf:({_PART}(?:/{_PART})?)/?", re.ASCII)
_MAX_PATH_CHARACTERS = 1024


def check_adapter_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        rule = "must be 1 to 256 letters, digits or any of _.:@/+-, the first a letter or a digit"
        raise kvrelay.InvalidRequestError(f"lora_name {rule}", "lora_name")


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (these remove `..`)


def check_path(path: str, field: str) -> None:
    if not 0 < len(path) <= _MAX_PATH_CHARACTERS or not path.isprintable():
        rule = f"must be 1 to {_MAX_PATH_CHARACTERS:,} printable characters"
        raise kvrelay.InvalidRequestError(f"{field} {rule}", field)


def source_of(path: str) -> AdapterSource:
    """OWNER/NAME[@REVISION] is on the hub, unless there is such a folder here."""
    check_path(path, "lora_path")
    if (match := _HUB_ID.fullmatch(path)) and not os.path.isdir(path):  # noqa: PTH112
        return AdapterSource(path=match[1], revision=match[2])
    return AdapterSource(path=_absolute(path))


def is_on_hub(source: AdapterSource) -> bool:
    return not source.path.startswith("/")


def _words(listed: str) -> list[str]:
    return [word.strip() for word in listed.split(",") if word.strip()]


def read_modules(listed: str) -> dict[str, AdapterSource]:
    """Reads --lora-modules."""
    modules: dict[str, AdapterSource] = {}
    for word in _words(listed):
        name, equals, path = word.partition("=")
        if not equals or name in modules:
            raise StartupError(f"--lora-modules takes NAME=PATH, each name once; not {word!r}")
        try:
            check_adapter_name(name)
            modules[name] = source_of(path)
        except kvrelay.Error as error:
            raise StartupError(f"--lora-modules {word}: {error}") from None
    return modules


class AllowedPlaces:
    """Reads --allowed-lora-paths or --allowed-model-paths."""

    def __init__(self, listed: str, flag: str) -> None:
        self._flag = flag
        self._folders: list[str] = []
        self._on_hub: list[str] = []
        for word in _words(listed):
            if match := _HUB_PLACE.fullmatch(word):
                self._on_hub.append(match[1])
            elif word.startswith("hf:"):
                rule = "takes folders, hf:OWNER and hf:OWNER/NAME"
                raise StartupError(f"{flag} {rule}; not {word!r}")
            else:
                self._folders.append(_absolute(word))

    def check(self, path: str) -> str:
        """Refuses an absolute path or a hub id that is outside them as it is written.

        Returns the allowed folder that holds the path; for a hub id, nothing.
        """
        contains, is_folder = PurePosixPath(path).is_relative_to, path.startswith("/")
        if not is_folder and any(map(contains, self._on_hub)):
            return ""
        if folders := [
            own for own in self._folders if contains(own) or contains(os.path.realpath(own))
        ]:
            return min(folders, key=len)
        what = "the folder" if is_folder else "the hub id"
        raise kvrelay.PermissionDeniedError(
            f"{what} {path} is not within the router's {self._flag}"
        )

    def source_of(self, path: str) -> AdapterSource:
        """Workers follow any links, and refuse files that then lie outside `within`."""
        source = source_of(path)
        source.within = self.check(source.path)
        return source
