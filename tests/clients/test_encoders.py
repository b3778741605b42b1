"""Real embedding and rerank models, against sentence-transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.cluster.harness import HOST, Launcher
from tests.tiny_encoders import tiny_embedder
from tests.tiny_models import save_tiny_llama

MINI, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PAGE = Path(__file__).parents[2] / "docs/embeddings.md"
TEXTS = [
    *PAGE.read_text().split("\n\n")[:20],
    PAGE.read_text(),
    "",
    "  Ünïcödé, 日本語 and 😀\r\n",
    "[CLS] [SEP] <s> [MASK]",
]


@pytest.fixture
def launch(tmp_path, tmp_path_factory):
    packed = tmp_path_factory.getbasetemp() / "packed"
    with Launcher(tmp_path, packed, save_tiny_llama(tmp_path / "llama")) as started:
        yield started


def assert_alike(vectors, wanted):
    lengths = [np.linalg.norm(own, axis=1) for own in (vectors, wanted)]
    cosines = (np.array(vectors) * wanted).sum(1) / lengths[0] / lengths[1]
    print(f"the least cosine is {cosines.min():.6f}")
    assert cosines.min() > 0.999
    assert lengths[0] == pytest.approx(lengths[1], rel=0.01)


@pytest.mark.parametrize(
    "model",
    [
        MINI,
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
    ],
)
def test_embeddings_match(launch, model):
    client = launch.serve(embedding_model=model).client
    assert_alike(client.embed(TEXTS).vectors, SentenceTransformer(model).encode(TEXTS))


def test_prompts_pooling_and_a_dense_layer_match_as_that_library_saves_them(launch, tmp_path):
    pooling = {"pooling_mode_max_tokens": True, "include_prompt": False}
    saved = {"prompts": {"query": "ask: ", "document": "read: "}, "default_prompt_name": "query"}
    theirs = SentenceTransformer(
        str(tiny_embedder(tmp_path / "old", pooling=pooling, dense=24, **saved))
    )
    theirs.save(str(tmp_path / "new"))
    client = launch.serve(embedding_model=tmp_path / "new").client
    assert_alike(client.embed(TEXTS).vectors, theirs.encode(TEXTS))
    assert_alike(client.embed(TEXTS, input_type="document").vectors, theirs.encode_document(TEXTS))


def test_scores_match_and_the_manuals_examples_run(launch, capsys):
    cluster = launch.serve(embedding_model=MINI, rerank_model=RERANKER)
    query = "How do I serve an embedding model?"
    results = sorted(cluster.client.rerank(query, TEXTS).results, key=lambda own: own.index)
    wanted = CrossEncoder(RERANKER).predict([(query, text) for text in TEXTS])
    found = np.array([own.relevance_score for own in results])
    print(f"the largest difference is {np.abs(found - wanted).max():.3f}")
    assert found == pytest.approx(wanted, abs=0.1)
    assert wanted.max() - wanted.min() > 10

    options = {
        "base_url": f"{cluster.url}/v1",
        "api_key": "none",
        "check_embedding_ctx_length": False,
    }
    assert (
        OpenAIEmbeddings(model=MINI, **options).embed_documents(TEXTS[:3])
        == cluster.client.embed(TEXTS[:3]).vectors
    )
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.S | re.M)
    assert examples
    for code in examples:
        code = code.replace("localhost:50051", cluster.target)
        exec(code.replace("localhost:8000", f"{HOST}:{cluster.port}"), {})
