"""`kvrelay download`."""

from common.cluster.settings import ModelSettings
from common.model.lookup import find_model


def download(model: ModelSettings) -> None:
    """Fetch a model into the hub's cache, and print its folder or its GGUF file."""
    from common.model.opening import check_model  # which brings in numpy

    check_model(model.model, model.revision, model.tokenizer, model.quantization)
    files = find_model(model.model, model.revision, weights=True)
    files.weight_files()
    print(files.location)
