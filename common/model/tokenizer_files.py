"""Makes a `tokenizers` tokenizer of whichever tokenizer files a folder has.

transformers and mistral-common are imported late, since most processes need neither.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

TEMPLATES_FOLDER = "additional_chat_templates"

# transformers' class for Llama would merge a sentencepiece model's spaces in the wrong order.
_PLAIN_SENTENCEPIECE = (None, "LlamaTokenizer", "LlamaTokenizerFast", "MistralCommonBackend")


def read_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    named = config.get("tokenizer_class")
    if not (folder / "tokenizer.json").exists():
        if (folder / "tekken.json").exists():
            return _from_tekken(folder / "tekken.json", config)
        # Mistral puts its version after the name, as in tokenizer.model.v3.
        models = [*folder.glob("tokenizer.model"), *folder.glob("tokenizer.model.v*")]
        if models and named in _PLAIN_SENTENCEPIECE:
            return _from_sentencepiece(max(models), config)
    # Mistral's own class has no `tokenizers` tokenizer, which grammars and streaming need.
    if named == "MistralCommonBackend":
        return TokenizersBackend.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


def _from_tekken(path: Path, config: dict[str, Any]) -> Any:
    """If the folder has no chat template, mistral-common writes that of the file's version."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path), config.get("chat_template"))
    tokenizer.add_bos_token = config.get("add_bos_token", True)
    return tokenizer


def _from_sentencepiece(path: Path, config: dict[str, Any]) -> Any:
    from sentencepiece import SentencePieceProcessor
    from transformers import TokenizersBackend

    model = SentencePieceProcessor(model_file=str(path))
    ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    defaults: dict[str, Any] = {key: model.id_to_piece(id_) for key, id_ in ids.items() if id_ >= 0}
    if model.is_control(model.piece_to_id("[INST]")):
        defaults["legacy"] = False  # Mistral's templates write the space after a control token
    unset = {name: value for name, value in defaults.items() if name not in config}
    with TemporaryDirectory() as folder:  # transformers converts only a file that is named *.model
        renamed = shutil.copy(path, Path(folder, "tokenizer.model"))
        tokenizer = TokenizersBackend.from_pretrained(path.parent, vocab_file=str(renamed), **unset)
    tokenizer.add_bos_token = config.get("add_bos_token", model.bos_id() >= 0)
    if not tokenizer.chat_template and path.suffix != ".model":
        from mistral_common.integrations.chat_templates import chat_templates

        tokenizer.chat_template = chat_templates.convert_tokenizer_to_chat_template(path)
    return tokenizer
