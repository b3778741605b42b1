"""Fits a small draft head for --speculate: python scripts/fit_head.py MODEL HEAD.safetensors

The model writes its own training text, and the head learns its next hidden state and next token.
The defaults take minutes on a CPU and make a weak head; more tokens make a better one.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaModel

from common.engine.speculation.sources import HEAD_VERSION

_LENGTH, _WRITING_BATCH, _FITTING_BATCH = 128, 128, 4


class Head(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.enorm, self.hnorm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.model = LlamaModel(config)
        del self.model.embed_tokens
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False).requires_grad_(False)

    def forward(self, embeddings: Tensor, states_before: Tensor) -> Any:
        joined = torch.cat([self.enorm(embeddings), self.hnorm(states_before)], -1)
        return self.model(inputs_embeds=self.eh_proj(joined), use_cache=False).last_hidden_state


def _opening(name: str) -> list[int]:
    """The tokens of a chat up to the user's first word, so that the model writes both sides."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template:
        return [tokenizer.bos_token_id]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
    return list(tokenizer.encode(chat.partition("\0")[0], add_special_tokens=False))


def _final_norm(model: Any) -> Any:
    return getattr(model.base_model, "norm", None) or model.base_model.ln_f


@torch.no_grad()
def _write(model: Any, opening: list[int], texts: int) -> tuple[Tensor, Tensor]:
    """Samples texts from the model. Returns their tokens, and the last layer's output at each."""
    states: list[Tensor] = []
    hook = _final_norm(model).register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 1.0}
    prompts = torch.tensor([opening] * texts)
    tokens = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=_LENGTH, **sampling
    )
    hook.remove()
    return tokens[:, :-1], torch.cat(states, 1)


def _fit(head: Head, model: Any, tokens: Tensor, states: Tensor, epochs: int) -> None:
    orders = (torch.split(torch.randperm(len(tokens)), _FITTING_BATCH) for _ in range(epochs))
    batches = [batch for order in orders for batch in order]
    optimizer = torch.optim.AdamW(
        [parameter for parameter in head.parameters() if parameter.requires_grad]
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches), pct_start=0.1)
    for batch in track(batches, "fitting"):
        with torch.no_grad():
            embeddings = model.get_input_embeddings()(tokens[batch]).float()
            before = nn.functional.pad(states[batch, :-1], (0, 0, 1, 0)).float()
            wanted = _final_norm(model)(states[batch]).float()
        with torch.autocast("cpu", torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            predicted = head(embeddings, before)
            logits, target = (head.lm_head(hidden).flatten(0, 1) for hidden in (predicted, wanted))
        # The loss covers the hidden state too, since each draft token starts from the previous
        # draft's state.
        loss = nn.functional.cross_entropy(logits.float(), target.float().softmax(-1))
        loss += nn.functional.smooth_l1_loss(predicted.float(), wanted)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def fit_head(
    name: str, path: Path, *, tokens: int, epochs: int, vocabulary: int, dtype: str = "float32"
) -> None:
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    model.generation_config.eos_token_id = None  # so that the model writes on into the next turn
    model_config, opening, texts = model.config, _opening(name), max(1, tokens // _LENGTH)
    sizes = [min(_WRITING_BATCH, texts - done) for done in range(0, texts, _WRITING_BATCH)]
    written = [_write(model, opening, size) for size in track(sizes, "writing")]
    shape = {
        "vocab_size": min(vocabulary, model_config.vocab_size),
        "hidden_size": model_config.hidden_size,
        "intermediate_size": 2 * model_config.hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": model_config.num_attention_heads,
        "num_key_value_heads": 1,
    }
    head = Head(config := LlamaConfig.from_dict(shape))
    head.lm_head.weight.data[:] = model.get_output_embeddings().weight.data[: config.vocab_size]
    head.model.norm.weight.data[:] = _final_norm(model).weight.data
    ids, states = (torch.cat(parts) for parts in zip(*written, strict=True))
    _fit(head, model, ids, states, epochs)
    tensors = {key: values.bfloat16() for key, values in head.state_dict().items()}
    save_file(tensors, path, {"kvrelay_head": HEAD_VERSION, "config": config.to_json_string()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("path", metavar="HEAD", type=Path, help="the file to write")
    parser.add_argument("--tokens", type=int, default=65_536, help="of text to learn from")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--vocabulary", type=int, default=8192, help="it guesses only ids below")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    if not arguments.path.parent.is_dir():
        parser.error(f"there is no folder {arguments.path.parent}")
    fit_head(**vars(arguments))


if __name__ == "__main__":
    main()
