"""Drawn pictures, and what transformers makes of a chat about them."""

import io
import random

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil


def noise(width=64, height=48, seed=None):
    """A random picture; without a seed, one that no cache has seen."""
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * width * height)
    )


def disc(colour):
    picture = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(picture).ellipse((80, 40, 240, 200), colour)
    return picture


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(*parts, detail="auto"):
    def part(own):
        if isinstance(own, str):
            return {"type": "text", "text": own}
        return {"type": "image", "image": own, "detail": detail}

    return [{"role": "user", "content": list(map(part, parts))}]


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        tiler = Idefics3ImageProcessorPil.from_pretrained(folder)
        length = self.model.model.image_seq_len
        self._processor = Idefics3Processor(tiler, self.tokenizer, image_seq_len=length)

    def inputs(self, messages):
        parts = [part for part in messages[0]["content"] if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        return self._processor(
            text=text,
            images=[[part["image"] for part in parts]],
            do_image_splitting=parts[0]["detail"] != "low",
            add_special_tokens=False,
            return_tensors="pt",
        )

    @torch.inference_mode()
    def logprobs(self, messages, reply):
        """The logprob of each of the reply's tokens, given the chat and the tokens before it."""
        inputs, wanted = self.inputs(messages), torch.tensor([reply])
        tokens = torch.cat([inputs["input_ids"], wanted[:, :-1]], 1)
        output = self.model(tokens, pixel_values=inputs["pixel_values"], logits_to_keep=len(reply))
        return output.logits.float().log_softmax(-1).gather(2, wanted[..., None]).ravel().numpy()
