"""What a router reads of a new checkpoint: where it is for good, its tokenizer and its defaults."""

import gc
import hashlib
import os
from dataclasses import replace
from pathlib import Path

import kvrelay
from common.cluster.adapter_paths import AllowedPlaces, check_path
from common.cluster.settings import ModelSettings, RouterSettings
from common.model.files import ModelFiles
from common.model.lookup import find_model, is_local
from common.model.tokenizer_files import TEMPLATES_FOLDER
from kvrelay.v1.cluster_pb2 import WeightsSource
from router_svc.preprocess.served_model import ServedModel, load_served_model

_MODEL_FILES = (
    *("config.json", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
_TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *(f"{TEMPLATES_FOLDER}/{name}.jinja" for name in ("default", "tool_use")),
)


def _content_of(files: ModelFiles) -> list[bytes]:
    """A digest of each file that a router reads; none for a tokenizer in an older format."""
    if files.text_files.read("tokenizer.json") is None:
        return []
    contents = *map(files.read, _MODEL_FILES), *map(files.text_files.read, _TEXT_FILES)
    return [hashlib.sha256(content or b"").digest() for content in contents]


class Checkpoints:
    """Its methods block, and raise StartupError for files that cannot be served."""

    def __init__(self, model: ModelSettings, router: RouterSettings, first: ServedModel) -> None:
        self._model, self._router = model, router
        self._last = _content_of(first.files), first
        listed = router.allowed_model_paths
        self._places = AllowedPlaces(listed, "--allowed-model-paths") if listed else None

    def locate(self, path: str, revision: str, previous: WeightsSource | None) -> WeightsSource:
        """Follows links and branches, which may move, so that every process reads the same."""
        check_path(path, "path")
        if is_here := is_local(path):
            path = os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (pathlib's may raise)
        if self._places:
            self._places.check(path if is_here else path.partition(":")[0])
        is_stand_in = self._model.name in self._router.stand_in_tokenizers.split(",")
        tokenizer = None if is_stand_in else self._model.tokenizer
        files = find_model(path, revision or None, weights=False, tokenizer=tokenizer)
        if is_here:
            path = str(files.fixed_location)
            if self._places:  # a GGUF file in a folder may be a link
                self._places.check(path)
        if files.tokenizer_json is None:
            files.json("config.json")  # a folder that is no checkpoint at all should say that
            tokenizer = self._present_tokenizer(previous)
        return WeightsSource(path=path, revision=files.revision, tokenizer=tokenizer or "")

    def _present_tokenizer(self, previous: WeightsSource | None) -> str:
        """A trainer often saves only the weights, and they then keep the tokenizer in use."""
        first = self._model
        source = previous or WeightsSource(
            path=first.model, revision=first.revision or "", tokenizer=first.tokenizer or ""
        )
        if source.tokenizer:
            return source.tokenizer
        if (folder := Path(source.path).expanduser()).is_dir():
            return str(folder.resolve())
        # A tokenizer on the hub is always read from the main branch.
        if not (is_local(source.path) or ":" in source.path or source.revision):
            return source.path
        raise kvrelay.InvalidRequestError(
            f"the checkpoint has no tokenizer files, and those of {source.path} cannot stand in; "
            "save the tokenizer beside the weights",
            "path",
        )

    def read(self, source: WeightsSource) -> ServedModel:
        """Most checkpoints of a run differ only in their weights, and then share one reading."""
        revision, tokenizer = source.revision or None, source.tokenizer or None
        files = find_model(source.path, revision, weights=False, tokenizer=tokenizer)
        content, (last_content, last) = _content_of(files), self._last
        if content and content == last_content:
            return last
        gc.collect()  # a tokenizer is tens of MiB in a cycle, and too few objects to be collected
        settings = ModelSettings(
            source.path, revision, max_model_len=self._model.max_model_len, tokenizer=tokenizer
        )
        model = load_served_model(settings, self._router)
        model = replace(model, names=last.names, encoders=last.encoders, others=last.others)
        self._last = _content_of(model.files), model
        return model
