"""A model's perplexity: python -m benchmarks.perplexity MODEL TEXT_FILE [CHUNKS]

As in llama-perplexity, the second half of each chunk of 512 tokens is scored.
"""

import math
import sys
from pathlib import Path
from statistics import mean

from benchmarks.serving import serving
from common.model.lookup import find_model

_CHUNK = 512


def main(model: str, text_file: str, chunks: str = "40") -> None:
    tokenizer = find_model(model, None, weights=False).load_tokenizer()
    tokens = tokenizer.encode(Path(text_file).read_text(), add_special_tokens=False)
    first = tokenizer.encode("")  # BOS, if the model wants one. It replaces a chunk's first token.
    tokens, losses = [*first, *tokens], []
    with serving(model) as client:
        for start in range(0, len(tokens) - _CHUNK + 1, _CHUNK)[: int(chunks)]:
            chunk = [*first, *tokens[start + len(first) : start + _CHUNK]]
            losses.append(client.score(chunk[: _CHUNK // 2 + 1], chunk[_CHUNK // 2 + 1 :]).loss)
    print(f"{math.exp(mean(losses)):.4f} over {len(losses)} chunks")


if __name__ == "__main__":
    main(*sys.argv[1:])
