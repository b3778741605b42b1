"""Fetches files, or parts of files, from the hub.

huggingface_hub is imported late, because that takes a third of a second and a local model does not
need it.
"""

import glob
import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.machine.errors import StartupError
from common.machine.folders import replacing
from common.model.tokenizer_files import TEMPLATES_FOLDER

COMMIT = re.compile(r"[0-9a-f]{40}")
_CHUNK_BYTES = 1 << 20
_CHUNK_VERSION = 1


def _bars_only_for_downloads() -> Any:
    """A progress bar class that stays hidden until there are bytes to download.

    The hub's own bars appear even when every file is already cached.
    """
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        downloading = False

        def __init__(self, **options: Any) -> None:
            self._counts_bytes = options.get("unit") == "B"
            super().__init__(**options)  # type: ignore[no-untyped-call]

        def refresh(self, *args: Any, **kwargs: Any) -> Any:
            Bar.downloading |= self._counts_bytes and bool(self.total)
            return super().refresh(*args, **kwargs)

        def display(self, *args: Any, **kwargs: Any) -> Any:
            return Bar.downloading and super().display(*args, **kwargs)

        def close(self) -> None:
            self.leave = Bar.downloading
            super().close()

    return Bar


@contextmanager
def _explaining_errors(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
        return
    except errors.GatedRepoError:
        problem = f"{model} is gated; accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"{model} has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"{model} is neither a folder nor a model on the hub; check the name, or set "
            "HF_TOKEN if it is private"
        )
    except Exception as error:  # the network's errors come from several libraries
        if constants.HF_HUB_OFFLINE:
            problem = f"{model} is not in the local cache, and HF_HUB_OFFLINE is set"
        else:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = (
                f"cannot download {model} ({reason}); check the name and the network, and set "
                "HF_TOKEN if it is gated or private"
            )
    raise StartupError(problem)


def _matched_something(record: logging.LogRecord) -> bool:
    """A repository of GGUF files may have none of the usual files, which deserves no warning."""
    return not record.getMessage().startswith("No files matched")


def _current_commit(model: str, revision: str | None) -> str | None:
    """The commit that files come from. A mirror's model info can name one that it no longer lists.

    If there is no answer, this returns `revision`, and the download uses the cache or says why not.
    """
    from huggingface_hub import file_exists, hf_hub_download

    if COMMIT.fullmatch(revision or ""):
        return revision
    with suppress(Exception):  # the network's errors come from several libraries
        # Asking first avoids the download's slow retries when the hub cannot be reached.
        if file_exists(model, "config.json", revision=revision):
            bars = _bars_only_for_downloads()
            config = hf_hub_download(model, "config.json", revision=revision, tqdm_class=bars)
            return Path(config).parent.name
    return revision


def download(
    model: str, revision: str | None, patterns: list[str], *, nested: bool = False
) -> Path:
    """Returns the snapshot's folder.

    Unless `nested`, a wildcard matches nothing in a subfolder, other than that of chat templates.
    """
    snapshot = _download(model, revision, patterns, None if nested else ["*/*"])
    in_subfolders = [
        glob.escape(path)
        for path in (() if nested else file_sizes(model, snapshot))
        if "/" in path and _is_wanted(path, patterns) and not (snapshot / path).exists()
    ]
    return _download(model, snapshot.name, in_subfolders, None) if in_subfolders else snapshot


def _is_wanted(path: str, patterns: list[str]) -> bool:
    is_template = path.startswith(f"{TEMPLATES_FOLDER}/")
    return path in patterns or (is_template and any(fnmatch(path, each) for each in patterns))


def _download(
    model: str, revision: str | None, patterns: list[str], ignored: list[str] | None
) -> Path:
    from huggingface_hub import snapshot_download

    logging.getLogger(snapshot_download.__module__).addFilter(_matched_something)
    with _explaining_errors(model, revision):
        snapshot = Path(
            snapshot_download(
                model,
                revision=_current_commit(model, revision),
                allow_patterns=patterns,
                ignore_patterns=ignored,
                tqdm_class=_bars_only_for_downloads(),
            )
        )
    with suppress(OSError):  # offline, the client finds a snapshot only if its folder exists
        snapshot.mkdir(parents=True, exist_ok=True)
    return snapshot


def file_sizes(model: str, snapshot: Path) -> dict[str, int]:
    """Every file of the commit, from the listing that `download` cached."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {own.path: own.size for own in get_cached_repo_tree(model, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:  # the cache is read-only, or from an older client
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        return {str(path.relative_to(snapshot)): path.stat().st_size for path in paths}


def safetensors_headers(model: str, revision: str) -> dict[str, tuple[str, list[int]]]:
    """The type and shape of each tensor of a model, read without its weights."""
    from huggingface_hub import get_safetensors_metadata

    try:
        remote = get_safetensors_metadata(model, revision=revision).files_metadata.values()
    except Exception as error:  # the network's errors come from several libraries
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"cannot read the safetensors headers of {model}: {reason}") from None
    return {name: (own.dtype, own.shape) for file in remote for name, own in file.tensors.items()}


@dataclass(frozen=True)
class RemoteFile:
    """Reads small parts of a file. They are cached, so a second start needs no network."""

    model: str
    commit: str
    path: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.model}/{self.path}"

    def read(self, offset: int, count: int) -> bytes:
        skipped = offset % _CHUNK_BYTES
        chunks = map(self._chunk, range(offset - skipped, offset + count, _CHUNK_BYTES))
        return b"".join(chunks)[skipped : skipped + count]

    def _chunk(self, start: int) -> bytes:
        """A chunk is cached behind its checksum. If it is damaged, it is fetched again."""
        from huggingface_hub import constants

        key = repr((self.name, self.commit, start)).encode()
        folder = Path(constants.HF_ASSETS_CACHE, "kvrelay")
        cached = folder / f"{hashlib.sha256(key).hexdigest()[:32]}.v{_CHUNK_VERSION}.chunk"
        with suppress(OSError):
            content = cached.read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return content[32:]
        data = self._fetch(start, min(_CHUNK_BYTES, self.size - start))
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"), replacing(cached) as file:
                file.write(hashlib.sha256(data).digest() + data)
        return data

    def _fetch(self, start: int, count: int) -> bytes:
        from huggingface_hub import constants, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

        with _explaining_errors(self.model, self.commit):
            url = hf_hub_url(self.model, self.path, revision=self.commit)
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply:
                hf_raise_for_status(reply)
                # A mirror may ignore the range, and send the file from its start.
                skipped, data = 0 if reply.status_code == 206 else start, bytearray()
                for piece in reply.iter_bytes():
                    data += piece[skipped:]
                    skipped = max(0, skipped - len(piece))
                    if len(data) >= count:
                        return bytes(data[:count])
            raise OSError(f"{self.path} is shorter than its listing says")
