"""Recall by meaning: python -m benchmarks.corpora.recall DOCUMENTS QUESTIONS [EMBEDDING_MODEL]

Both files are JSON Lines: "id" and "text"; and "question", "answers" and the id of its "document".
"""

import json
import sys
from pathlib import Path

from benchmarks.corpora.selecting import (
    CORPUS,
    EMBEDDING_MODEL,
    RERANK_MODEL,
    Question,
    report_by_meaning,
)
from benchmarks.serving import serving
from common.cluster.settings import DEFAULT_MODEL


def main(documents_path: str, questions_path: str, model: str = EMBEDDING_MODEL) -> None:
    lines = Path(questions_path).read_text("utf-8-sig").split("\n")
    questions = [Question(**json.loads(line)) for line in lines if line.strip()]
    encoders = ("--embedding-model", model, "--rerank-model", RERANK_MODEL)
    sizes = ("--kv-cache-memory=256MiB", "--store-memory=64MiB")
    with serving(DEFAULT_MODEL, *encoders, *sizes) as client:
        results = client.corpus.add(CORPUS, documents_path, text_only=True)
        assert {result.outcome for result in results} == {"added"}
        report_by_meaning(client, questions)


if __name__ == "__main__":
    main(*sys.argv[1:])
