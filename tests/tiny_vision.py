"""Tiny random Gemma 3 and Qwen3.5 models with encoders, and what transformers makes of them."""

import asyncio
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3Processor,
    Qwen3VLProcessor,
)
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from common.model.families import read_spec
from common.model.files import ModelFiles
from kvrelay.v1.inference_pb2 import Image
from router_svc.preprocess.images import ImageReader
from tests.pictures import encoded
from tests.tiny_families import save_tiny, tiny_config
from tests.tiny_models import byte_tokenizer

IMAGE_TOKEN = 258
GEMMA_TOKENS = 49  # more than its window, and no whole number of blocks

_ENCODER = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
_QWEN = {
    "vision_config": _ENCODER
    | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36},
    "image_token_id": IMAGE_TOKEN,
}
_OPTIONS = {
    "gemma3": {
        "vision_config": _ENCODER
        | {"num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 56}
        | {"vision_use_head": False},
        "mm_tokens_per_image": GEMMA_TOKENS,
        "image_token_index": IMAGE_TOKEN,
    },
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
}
_GEMMA_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
# It ends soon after the last part, so that a prompt's last block may begin inside an image.
_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %};{% endfor %}"
)


def seeing_config(family):
    text = tiny_config(f"{family}_text").to_dict() | {"vocab_size": 261}
    if family == "gemma3":
        text["final_logit_softcapping"] = None  # transformers applies none beside an encoder
    else:
        rope = {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [6, 4, 2]}
        text |= {"rope_parameters": text["rope_parameters"] | rope, "partial_rotary_factor": 0.75}
    return AutoConfig.for_model(family, text_config=text, **_OPTIONS[family])


def _calm_recurrences(path):
    """Makes each state remember many tokens, as a trained one does.

    One that forgets at once may give a token an output near zero, whose norm magnifies rounding.
    """
    tensors = load_file(path)
    save_file({name: own - 3 * name.endswith("A_log") for name, own in tensors.items()}, path)


def save_seeing(family, folder):
    save_tiny(family, folder, config=seeing_config(family))
    tokenizer = byte_tokenizer()
    if family == "gemma3":
        tokenizer.add_tokens(list(_GEMMA_TOKENS.values()), True)
        image = "<start_of_image>"
        processor = Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
    else:
        _calm_recurrences(folder / "model.safetensors")
        tokenizer.add_tokens(_QWEN_TOKENS, True)
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        size = {"shortest_edge": 16 * 16, "longest_edge": 4096 * 4096}
        processor = Qwen2VLImageProcessorPil(patch_size=4, size=size)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image)
    tokenizer.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def image_reader(folder, context=1024):
    files = ModelFiles(folder, "")
    return ImageReader(files, read_spec(files.json("config.json")).vision, context)


def read_chat(folder, messages, context=1024):
    """The tokens and tiles that a router makes of a chat."""
    tokenizer, reader = AutoTokenizer.from_pretrained(folder), image_reader(folder, context)
    parts = (part for part in messages[0]["content"] if part["type"] == "image")
    images = [Image(data=encoded(part["image"]), detail=part["detail"]) for part in parts]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    text, tiles = asyncio.run(reader.expand(text, images))
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return tokens, reader.place(tiles, tokens)


def _processor(folder, family):
    if family == "gemma3":
        tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=_GEMMA_TOKENS)
        images = Gemma3ImageProcessorPil.from_pretrained(folder)
        return Gemma3Processor(images, tokenizer, image_seq_length=GEMMA_TOKENS)
    images = Qwen2VLImageProcessorPil.from_pretrained(folder)
    # It would insist on a video processor, which needs torchvision.
    with patch.object(Qwen3VLProcessor, "check_argument_for_proper_class"):
        return Qwen3VLProcessor(images, AutoTokenizer.from_pretrained(folder), None)


@torch.inference_mode()
def transformers_view(folder, messages):
    """The tokens that transformers' processor makes of a chat, and the logits after each."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = _processor(folder, model.config.model_type)
    inputs = processor(
        text=processor.tokenizer.apply_chat_template(messages, tokenize=False),
        images=[[part["image"] for part in messages[0]["content"] if part["type"] == "image"]],
        add_special_tokens=False,
        return_tensors="pt",
    )
    return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].numpy()
