"""Real PEFT adapters with random weights, for the tiny models."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig

from tests.tiny_families import auto_class


def _base(model_folder):
    kind = auto_class(AutoConfig.from_pretrained(model_folder))
    return kind.from_pretrained(model_folder, dtype=torch.float32)


def save_adapter(model_folder, folder, seed=0, **options):
    """Its weights are large enough to change every reply. `options` are LoraConfig's."""
    config = LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model, chance = get_peft_model(_base(model_folder), config), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if "lora_" in name:
                values.copy_(values.normal_(0, 0.12, generator=chance).bfloat16())
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def peft_logits(model_folder, folder, tokens):
    model = PeftModel.from_pretrained(_base(model_folder), folder).eval()
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens])).logits[0].numpy()
