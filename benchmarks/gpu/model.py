"""Saves a model of random weights, and transformers' logits for one prompt as a reference."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from benchmarks.gpu.sizes import Size

REFERENCE = "transformers.json"


def _save_tokenizer(folder: Path, vocabulary: int) -> None:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += (f"t{number}" for number in range(len(pieces), vocabulary))
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def _tokens_per_second(model: Any, prompt: torch.Tensor, reply: int) -> float:
    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()
        return time.perf_counter() - began

    seconds(1 + reply)  # a warm-up, since some kernels are planned anew for each length
    return reply / (seconds(1 + reply) - seconds(1))


def run(folder: Path, size: Size) -> None:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(size.device):
        config = AutoConfig.for_model("llama", **size.config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.tensor([size.prompt(size.long_prompt // 4)], device=size.device)
    with torch.inference_mode():
        logits = model(prompt, logits_to_keep=1).logits[0, 0].tolist()
    rate = _tokens_per_second(model, prompt[:, : size.question], min(size.reply, 32))
    model.save_pretrained(folder, max_shard_size="2GB")
    _save_tokenizer(folder, size.config["vocab_size"])
    (folder / REFERENCE).write_text(json.dumps({"prompt": prompt[0].tolist(), "logits": logits}))
    print(f"saved {model.num_parameters():,} random weights")
    print(f"transformers' `generate` gives one user {rate:,.0f} tokens a second")
