"""`kvrelay download`."""

from common.cluster.settings import ModelSettings
from common.model.lookup import check_model, find_model


def download(model: ModelSettings) -> None:
    """Fetch a model into the hub's cache, and print its folder or its GGUF file."""
    check_model(model.model, model.revision, model.tokenizer, model.quantization)
    files = find_model(model.model, model.revision, weights=True)
    files.weight_files()
    print(files.location)
