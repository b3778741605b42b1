"""API keys, and the tenants that they belong to."""

import asyncio
import codecs
import hashlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvrelay
from common.cluster.credentials import bearer_of
from common.cluster.settings import RouterSettings
from common.machine.errors import StartupError
from kvrelay.protocol.channels import is_token
from router_svc.preprocess.caller import Tenant

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 1.0
_NAME = re.compile(r"[\w.@-]{1,64}")
# Tables and lists put these around a value. Read as part of a key, they would lock its holder out.
_PUNCTUATION = "\"'`,;:|<>"
# Matches a table's heading, a title, a rule or a bullet. Read as a key, it would let anyone in.
_HEADING = re.compile(
    r"((api[_-]?)?(key|token)s?|tenants?|[\W_]+) .*|\S+ (api[_-]?)?keys?|secret tenant", re.I
)


_ANYONE = Tenant("", is_admin=True)
_OPERATOR = Tenant("default", is_admin=True)

Keys = dict[bytes, Tenant]


def _digest(key: str) -> bytes:
    """Keys are looked up by digest, so the time taken tells nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _problem_with(key: str, name: str) -> str:
    if not is_token(key):
        return "has a key that is not printable ASCII"
    if _HEADING.fullmatch(f"{key} {name}"):
        return "looks like a heading, and anyone could guess it; remove it, or begin it with #"
    # In `KEY,TENANT admin`, the first two columns would pass for a key.
    if key != key.strip(_PUNCTUATION) or (name == "admin" and re.search("[,;]", key)):
        return "has quotes or a separator beside its key; put only spaces between the columns"
    if not _NAME.fullmatch(name):
        return "has a tenant that is not 1 to 64 letters, digits or _.@-"
    return ""


def parse_keys(content: bytes) -> Keys:
    """Reads lines of `KEY TENANT` or `KEY TENANT admin`. An error never quotes a line."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is neither UTF-8 nor UTF-16") from None
    keys: Keys = {}
    for number, line in enumerate(text.splitlines(), 1):
        match re.split(r"(?:^|\s)#", line)[0].split():
            case []:
                pass
            case [key, name, *rest] if rest in ([], ["admin"]):
                if problem := _problem_with(key, name):
                    raise ValueError(f"line {number} {problem}")
                tenant = Tenant(name, is_admin=bool(rest))
                if keys.setdefault(_digest(key), tenant) != tenant:
                    raise ValueError(f"line {number} gives an earlier line's key other rights")
            case _:
                raise ValueError(f"line {number} is not `KEY TENANT` or `KEY TENANT admin`")
    return keys


class Tenants:
    def __init__(self, settings: RouterSettings) -> None:
        self._needs_keys = settings.has_keys
        self._fixed: Keys = {}
        if settings.api_key is not None:
            if not is_token(settings.api_key.strip()):
                raise StartupError("--api-key must be printable ASCII with no spaces")
            self._fixed[_digest(settings.api_key.strip())] = _OPERATOR
        self._path = None if settings.api_keys_file is None else Path(settings.api_keys_file)
        self._from_file: Keys = {}
        self.problem = ""
        if self._path:
            self._content = self._read(self._path)
            if problem := self._load(self._content):
                raise StartupError(problem)

    def identify(self, authorization: str, *, admin: bool = False) -> Tenant:
        if not self._needs_keys:
            return _ANYONE
        if not (key := bearer_of(authorization)):
            raise kvrelay.AuthenticationError(
                "this server needs an API key; send `Authorization: Bearer KEY`"
            )
        digest = _digest(key)
        if (tenant := self._fixed.get(digest) or self._from_file.get(digest)) is None:
            raise kvrelay.AuthenticationError("the API key is not valid")
        if admin and not tenant.is_admin:
            raise kvrelay.PermissionDeniedError("this needs an admin key")
        return tenant

    async def follow(self) -> None:
        """Reloads the file when it changes. If it is then unusable, the keys stay as they were."""
        if self._path is None:
            return
        # The file has its own thread. In a shared pool, a tenant's flood of texts could delay the
        # removal of that tenant's key.
        previous, reader = self._content, ThreadPoolExecutor(1)
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            content = await asyncio.get_running_loop().run_in_executor(
                reader, self._read, self._path
            )
            # New content must be read twice, so that a file is not loaded while it is written.
            if content == previous != self._content:
                self._content, self.problem = content, self._load(content)
                if self.problem:
                    log.error("%s; keeping the keys that it had before", self.problem)
            previous = content

    @staticmethod
    def _read(path: Path) -> bytes | str:
        """The file's bytes, or as a string the reason why it cannot be read."""
        try:
            return path.read_bytes()
        except OSError as error:
            return str(error.strerror)

    def _load(self, content: bytes | str) -> str:
        """Replaces the keys with those in `content`, or returns what is wrong with it."""
        try:
            if isinstance(content, str):
                raise ValueError(content)
            self._from_file = parse_keys(content)
        except ValueError as error:
            return f"cannot use --api-keys-file {self._path}: {error}"
        log.info("%d keys in %s", len(self._from_file), self._path)
        return ""
