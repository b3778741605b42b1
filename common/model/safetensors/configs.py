"""Finds a checkpoint's quantisation config."""

from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.safetensors.schemes import Schemes, unsupported


def _find_options(files: ModelFiles) -> object:
    config = files.json("config.json")
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and holder.get(key):
                return holder[key]
    # Before transformers knew these methods, their tools wrote files of their own.
    for name in ("quantize_config.json", "quant_config.json"):
        if {"bits", "w_bit"} & (options := files.json(name, required=False)).keys():
            return {"quant_method": "awq" if "w_bit" in options else "gptq"} | options
    modelopt = files.json("hf_quant_config.json", required=False).get("quantization")
    if isinstance(modelopt, dict) and modelopt.get("quant_algo"):
        return {"quant_method": "modelopt"}
    return None


def read_schemes(files: ModelFiles) -> Schemes | None:
    """None for a checkpoint that declares no quantisation. This needs no weight file."""
    if (options := _find_options(files)) is None:
        return None
    from common.model.safetensors.methods import read_method  # which brings in pydantic

    schemes = read_method(options)
    if schemes.method == "mxfp4" and files.json("config.json").get("model_type") != "gpt_oss":
        raise unsupported("mxfp4", "it reads that only for gpt-oss, and in GGUF files")
    return schemes


def already_quantized(choice: str, how: str) -> StartupError:
    return StartupError(
        f"--quantization {choice} needs a float checkpoint, and this one is quantised already "
        f"({how}); leave the flag out"
    )


def check_quantization(files: ModelFiles, choice: str | None) -> None:
    """Refuses whatever the config alone rules out, so that no weights are downloaded in vain."""
    schemes = read_schemes(files)
    if choice and schemes and (schemes.has_weights or schemes.method == "mxfp4"):
        raise already_quantized(choice, schemes.method)
