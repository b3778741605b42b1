"""`kvrelay download`."""

from common.cluster.settings import ModelSettings
from common.model.families import read_spec
from common.model.lookup import find_model


def download(model: ModelSettings) -> None:
    """Fetch a model into the hub's cache, and print its folder or its GGUF file."""
    files = find_model(model.model, model.revision, weights=False, tokenizer=model.tokenizer)
    read_spec(files.json("config.json"))
    files = find_model(model.model, model.revision, weights=True)
    files.weight_files()
    print(files.location)
