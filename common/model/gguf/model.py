"""A GGUF model, put together from the headers of its parts and of its mmproj file."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.gguf.architectures.shared import Config
from common.model.gguf.config import read_config
from common.model.gguf.file_names import part_names, projector_names
from common.model.gguf.generation import read_generation_config
from common.model.gguf.header import Header, Source, read_header
from common.model.gguf.layout import as_stored, decoder_views, encoder_views
from common.model.gguf.projector import image_token, projects_to, with_vision
from common.model.gguf.tokenizer import tokenizer_files
from common.model.gguf.views import View
from common.model.spec import ModelSpec

log = logging.getLogger(__name__)


class Directory(Protocol):
    """Where a model's files are: on disk, or in a repository on the hub."""

    def open(self, name: str) -> Source:
        """Raises StartupError if there is no such file."""

    def names_near(self, name: str) -> list[str]:
        """At least the GGUF files in this file's folder and in the one above it."""


@dataclass(frozen=True)
class GgufModel:
    sources: dict[str, Source]  # by name: each part in order, and then any mmproj file
    metadata: Mapping[str, Any]
    spec: ModelSpec  # with the names that `views` has
    views: dict[str, View]
    configs: dict[str, Config]  # what transformers would keep in each JSON file

    @property
    def name(self) -> str:
        return next(iter(self.sources.values())).name

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        with _naming(self.name):
            return tokenizer_files(self.metadata)

    def read(self, name: str) -> bytes | None:
        """What this file of the model's folder would hold, or None if there would be none."""
        if name in self.configs:
            return json.dumps(self.configs[name]).encode()
        is_text = name.startswith(("tokenizer", "chat_template"))
        return self.tokenizer_files.get(name) if is_text else None


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        problem = str(error).replace("the model's config.json", "its metadata")
        raise StartupError(f"cannot serve {file}: {problem}") from None


def _joined(parts: list[Source]) -> Header:
    """The first part has the metadata, and each has some of the tensors."""
    headers = [read_header(part) for part in parts]
    for number, (part, header) in enumerate(zip(parts, headers, strict=True)):
        own, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (own, count) != (number, len(parts)):
            raise StartupError(
                f"{part.name} has split.no {own!r:.20} and split.count {count!r:.20}, which its "
                "name does not match; parts must be called NAME-00001-of-0000N.gguf and so on"
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    total = sum(len(header.tensors) for header in headers)
    claimed = [header.metadata.get("split.tensors.count", total) for header in headers]
    if len(parts) > 1 and any(count != total for count in (len(tensors), *claimed)):
        raise StartupError(f"the parts of {parts[0].name} are not of one model; fetch them again")
    return Header(headers[0].metadata, tensors)


def _find_projector(
    directory: Directory, names: list[str], text: Config
) -> tuple[str, Source, Header] | None:
    for name in names:
        if projects_to(header := read_header(source := directory.open(name)), text):
            return name, source, header
    return None


def read_model(directory: Directory, name: str) -> GgufModel:
    """Reads and checks everything but the tensors' values. `name` is that of any part."""
    names = part_names(name)
    sources = {part: directory.open(part) for part in names}
    header = _joined(list(sources.values()))
    with _naming(first := sources[names[0]].name):
        text = read_config(header)
        spec, token = read_spec(text), image_token(header, text)
        configs = {
            "config.json": text,
            "generation_config.json": read_generation_config(header),
        }
    views: dict[str, View] = {}
    projectors = projector_names(names[0], directory.names_near(names[0]))
    if token is not None and (found := _find_projector(directory, projectors, text)):
        projector_name, sources[projector_name], projector = found
        with _naming(sources[projector_name].name):
            config, configs["preprocessor_config.json"] = with_vision(text, projector, token)
            configs["config.json"], spec = config, read_spec(config)
            assert spec.vision
            views = encoder_views(spec.vision, spec.hidden_size, projector)
    elif projectors:
        log.warning(
            "serving only text: %s is not used, since kvrelay reads an mmproj file only for the "
            "Idefics3 model that it was made for",
            projectors[0],
        )
    with _naming(first):
        spec = as_stored(spec, header)
        return GgufModel(
            sources, header.metadata, spec, views | decoder_views(spec, header), configs
        )
