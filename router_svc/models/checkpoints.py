"""What a router reads of a new checkpoint: where it is for good, its tokenizer and its defaults."""

import os
from dataclasses import replace
from pathlib import Path

import kvrelay
from common.cluster.adapter_paths import AllowedPlaces, check_path
from common.cluster.settings import ModelSettings, RouterSettings
from common.machine.errors import StartupError
from common.model.lookup import find_model
from kvrelay.v1.cluster_pb2 import WeightsSource
from router_svc.preprocess.served_model import ServedModel, load_served_model


def _is_local(name: str) -> bool:
    """As `find_model` decides it. A folder's name may be followed by `:TAG`."""
    places = (Path(own).expanduser() for own in (name, name.rpartition(":")[0]) if own)
    return name.startswith(("/", ".", "~")) or any(place.exists() for place in places)


class Checkpoints:
    """Its methods block, and raise StartupError for files that cannot be served."""

    def __init__(self, model: ModelSettings, router: RouterSettings) -> None:
        self._model, self._router = model, router
        listed = router.allowed_model_paths
        self._places = AllowedPlaces(listed, "--allowed-model-paths") if listed else None

    def locate(self, path: str, revision: str, previous: WeightsSource | None) -> WeightsSource:
        """Follows links and branches, which may move, so that every process reads the same."""
        check_path(path, "path")
        if is_local := _is_local(path):
            path = os.path.realpath(Path(path).expanduser())
        if self._places:
            self._places.check(path if is_local else path.partition(":")[0])
        tokenizer = self._model.tokenizer
        files = find_model(path, revision or None, weights=False, tokenizer=tokenizer)
        if is_local:
            path = str(files.fixed_location)
            if self._places:  # a GGUF file in a folder may be a link
                self._places.check(path)
        if files.tokenizer_json is None:
            files.json("config.json")  # a folder that is no checkpoint at all should say that
            tokenizer = self._present_tokenizer(previous)
        return WeightsSource(path=path, revision=files.revision, tokenizer=tokenizer or "")

    def _present_tokenizer(self, previous: WeightsSource | None) -> str:
        """A trainer often saves only the weights, and they then keep the tokenizer in use."""
        first = WeightsSource(path=self._model.model, revision=self._model.revision or "")
        source = previous or first
        if source.tokenizer:
            return source.tokenizer
        if (folder := Path(source.path).expanduser()).is_dir():
            return str(folder.resolve())
        # A tokenizer on the hub is always read from the main branch.
        if not (_is_local(source.path) or ":" in source.path or source.revision):
            return source.path
        raise kvrelay.InvalidRequestError(
            f"the checkpoint has no tokenizer files, and those of {source.path} cannot stand in; "
            "save the tokenizer beside the weights",
            "path",
        )

    def read(self, source: WeightsSource, like: ServedModel) -> ServedModel:
        """`like` is another version of the model, whose names and neighbours this one keeps."""
        settings = ModelSettings(
            source.path,
            source.revision or None,
            max_model_len=self._model.max_model_len,
            tokenizer=source.tokenizer or None,
        )
        try:
            model = load_served_model(settings, self._router)
        except OSError as error:
            raise StartupError(f"cannot read {source.path}: {error}") from None
        return replace(model, names=like.names, encoders=like.encoders, others=like.others)
