"""Finds an adapter's files, on this machine or on the hub."""

from pathlib import Path

import kvrelay
from common.cluster.adapter_paths import is_on_hub
from common.machine.errors import StartupError
from common.machine.sizes import format_size
from common.model import hub
from common.model.adapters import ADAPTER_FILES
from kvrelay.v1.adapters_pb2 import AdapterSource

# Files are read whole, and may hold wider numbers than the adapter does in memory.
_MOST_FILE_BYTES_PER_BYTE = 4


def find_adapter(source: AdapterSource, budget: int) -> Path:
    """Returns its folder, which for one from the hub is named after its commit."""
    try:
        folder = _download(source) if is_on_hub(source) else _local_folder(source)
        files = [path for name in ADAPTER_FILES if (path := folder / name).exists()]
        if odd := [path.name for path in files if not path.is_file()]:  # a pipe might never end
            raise kvrelay.InvalidRequestError(f"its {odd[0]} is not a plain file", "lora_path")
        size = sum(path.stat().st_size for path in files)
    except OSError as error:
        raise kvrelay.NotFoundError(f"its files cannot be read: {error.strerror}") from None
    except RuntimeError:
        raise kvrelay.NotFoundError("its path has a loop of symbolic links") from None
    if size > _MOST_FILE_BYTES_PER_BYTE * budget:
        raise too_large(size, budget)
    return folder


def too_large(size: int, budget: int) -> kvrelay.Error:
    problem = f"its {format_size(size)} exceed --lora-memory of {format_size(budget)}; raise that"
    return kvrelay.InvalidRequestError(problem, "lora_path")


def _download(source: AdapterSource) -> Path:
    try:
        return hub.download(source.path, source.revision or None, list(ADAPTER_FILES))
    except StartupError as error:
        raise kvrelay.NotFoundError(str(error)) from None


def _local_folder(source: AdapterSource) -> Path:
    folder = Path(source.path).resolve()
    if source.within:
        allowed = Path(source.within).resolve()
        paths = [folder, *((folder / name).resolve() for name in ADAPTER_FILES)]
        if not all(path.is_relative_to(allowed) for path in paths):
            raise kvrelay.PermissionDeniedError("a symbolic link leads out of --allowed-lora-paths")
    if not folder.is_dir():
        raise kvrelay.NotFoundError("there is no such folder on the worker's machine")
    return folder
