"""`kvrelay download`."""

from common.cluster.settings import ModelSettings
from common.model.encoders.lookup import find_encoder
from common.model.lookup import find_model


def download(model: ModelSettings) -> None:
    """Fetch a model and any encoders into the hub's cache, and print its folder or GGUF file."""
    from common.model.opening import check_model  # which brings in numpy

    check_model(model.model, model.revision, model.tokenizer, model.quantization)
    files = find_model(model.model, model.revision, weights=True)
    files.weight_files()
    for choice in model.encoders:
        find_encoder(choice, weights=True).weight_files("")
    print(files.location)
