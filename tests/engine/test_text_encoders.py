"""Embedding and rerank models in one process: against transformers, and bit for bit."""

import asyncio
import json
import random
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from common.cluster.settings import EngineSettings
from common.engine.ops._native import runnable_kernels
from common.engine.ops.native import NativeOps
from common.engine.ops.reference import TorchOps
from common.engine.runner.text_encoder import PASS_TEXTS, PASS_TOKENS, Text
from common.engine.selftest.encoders import encoder_numerics
from common.machine.errors import StartupError
from common.model.encoders import EncoderChoice
from common.model.encoders.lookup import find_encoder
from common.worker.encoder_queue import EncoderQueue
from common.worker.text_encoders import load_encoder
from router_svc.preprocess.encoder_inputs import ServedEncoder
from tests.tiny_encoders import MAX_TOKENS, tiny_embedder, tiny_reranker, write_json

TEXTS = ["Where is the ferry?", "", "x", "It leaves from pier 3, " * 9, "too long " * 99]
FAMILIES = ("bert", "xlm-roberta", "distilbert")


def native(kernels=None, threads=2):
    return NativeOps(kernels or runnable_kernels()[0], threads)


class Loaded:
    """An encoder with the router's tokenizing before it."""

    def __init__(self, task, folder, ops=None):
        choice = EncoderChoice(task, str(folder), names=("tiny",))
        settings = EngineSettings(cache_dir=str(folder / "cache"))
        self.encoder, self.status = load_encoder(choice, settings, ops or native())
        self.served = ServedEncoder(choice)

    def texts(self, texts, query=None, input_type="", sigmoid=False):
        reading = (
            self.served.of_pairs(query, texts) if query else self.served.of_texts(texts, input_type)
        )
        inputs = asyncio.run(reading).inputs
        return [Text(list(own.token_ids), own.second_type, own.unpooled, sigmoid) for own in inputs]

    def __call__(self, *arguments, **options):
        texts = self.texts(*arguments, **options)
        return np.concatenate([self.encoder.encode_now([text]) for text in texts])


@torch.no_grad()
def outputs_of(kind, folder, *texts):
    model, tokenizer = kind.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = (
        tokenizer(*own, truncation=True, return_tensors="pt") for own in zip(*texts, strict=True)
    )
    return [model(**own)[0][0].numpy() for own in inputs]


def assert_close(found, wanted, tolerance):
    assert np.abs(found - wanted).max() < tolerance * np.std(wanted)
    assert np.abs(found[::-1] - wanted).max() > 3 * tolerance * np.std(wanted), "all are alike"


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_and_scores_are_those_of_transformers(tmp_path, family):
    embedder, reranker = (
        tiny_embedder(tmp_path / "e", family),
        tiny_reranker(tmp_path / "r", family),
    )
    means = np.array([rows.mean(0) for rows in outputs_of(AutoModel, embedder, TEXTS)])
    vectors = means / np.linalg.norm(means, axis=1, keepdims=True)
    documents, query = [text or "." for text in TEXTS], "When does it leave?"
    logits = np.array(
        outputs_of(AutoModelForSequenceClassification, reranker, [query] * 5, documents)
    )
    for ops, tolerance in ((TorchOps("float32", 1), 1e-3), (native(), 0.15)):
        assert_close(Loaded("embedding", embedder, ops)(TEXTS), vectors, tolerance)
        scoring = Loaded("rerank", reranker, ops)
        assert_close(found := scoring(documents, query), logits, tolerance)
        chances = scoring(documents, query, sigmoid=True)
        assert chances == pytest.approx(1 / (1 + np.exp(-found)), abs=1e-6)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_pair_is_cut_and_framed_as_its_tokenizer_would(tmp_path, family):
    served = ServedEncoder(
        EncoderChoice("rerank", str(tiny_reranker(tmp_path, family)), names=("",))
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    documents = ["b " * length for length in range(12)]
    for limit in (11, 12):
        tokenizer.enable_truncation(limit)
        for query in ("a " * length for length in range(12)):
            wanted = tokenizer.encode_batch([(query, own) for own in documents])
            read = asyncio.run(served.of_pairs(query, documents, limit))
            found = [(own.token_ids, own.second_type) for own in read.inputs]
            assert found == [(own.ids, sum(own.type_ids)) for own in wanted]
            assert read.truncated == [at for at, own in enumerate(wanted) if own.overflowing]


def test_a_long_query_and_a_long_document_cost_no_more_than_each_alone(tmp_path):
    served = ServedEncoder(EncoderChoice("rerank", str(tiny_reranker(tmp_path)), names=("",)))

    def seconds(*pairs):
        began = time.process_time()
        for query, documents in pairs:
            asyncio.run(served.of_pairs(query, documents))
        return time.process_time() - began

    long = "." * 8000
    apart = seconds((long, ["."]), (".", [long] * 4))
    assert seconds((long, [long] * 4)) < 3 * apart + 0.1
    assert seconds((long, ["."] * 200)) < 3 * apart + 0.1


POOLED = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, at: np.average(rows, 0, np.arange(len(rows)) + at + 1),
    "lasttoken": lambda rows, _: rows[-1],
}


@pytest.mark.parametrize("modes", [["cls"], list(POOLED)])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_prompts_and_dense_layers_are_the_checkpoints(tmp_path, modes, include_prompt):
    pooling = {"pooling_mode": modes, "include_prompt": include_prompt}
    prompts = {"query": "ask: ", "passage": "read this: "}
    folder = tiny_embedder(
        tmp_path, pooling=pooling, dense=24 * (len(modes) == 1), normalize=False, prompts=prompts
    )
    loaded = Loaded("embedding", folder, TorchOps("float32", 1))
    for input_type, prompt in (("", ""), ("query", "ask: "), ("document", "read this: ")):
        first = 0 if include_prompt or not prompt else 1 + len(prompt.replace(" ", ""))
        each = outputs_of(AutoModel, folder, [prompt + text for text in TEXTS])
        wanted = np.array(
            [np.hstack([POOLED[m](rows[first:], first) for m in modes]) for rows in each]
        )
        if len(modes) == 1:
            bias, weight = (
                own.numpy() for own in load_file(folder / "2_Dense/model.safetensors").values()
            )
            wanted = np.tanh(wanted @ weight.T + bias)
        assert_close(loaded(TEXTS, input_type=input_type), wanted, 1e-3)


@pytest.mark.parametrize("task", ["embedding", "rerank"])
def test_bits_depend_on_neither_the_batch_nor_the_kernels_nor_the_threads(tmp_path, task):
    folder = (tiny_embedder if task == "embedding" else tiny_reranker)(tmp_path)
    first, chance = Loaded(task, folder), random.Random(0)
    words = ["ab, c" * chance.choice((0, 1, 3, 4, 8, 30)) + str(n) for n in range(40)] + TEXTS
    texts = first.texts(words, "a query" if task == "rerank" else None)
    alone = [first.encoder.encode_now([text]).tobytes() for text in texts]
    assert len(set(alone)) == len(texts)
    for threads, kernels in enumerate(runnable_kernels(), 1):
        loaded = Loaded(task, folder, native(kernels, threads))
        assert loaded.status.system_fingerprint == first.status.system_fingerprint
        left = chance.sample(range(len(texts)), len(texts))
        while left:
            batch = []
            while left and sum(len(texts[at].tokens) for at in batch) < PASS_TOKENS:
                batch.append(left.pop())
            rows = loaded.encoder.encode_now([texts[at] for at in batch])
            assert [row.tobytes() for row in rows] == [alone[at] for at in batch]


def test_the_arithmetic_has_its_known_digest():
    """Stored vectors and fingerprints depend on it."""
    assert encoder_numerics(native()) == "08851d41d0646175"


class OneThread:
    """Runs work as the engine does, and notes the texts of each pass."""

    def __init__(self):
        self.passes = []

    async def run_between_steps(self, owner, work):
        self.passes.append(owner.calls)
        list(work)
        await asyncio.sleep(0)


def test_tenants_take_turns_and_questions_overtake_and_abandoned_work_is_dropped(tmp_path):
    loaded, engine = Loaded("embedding", tiny_embedder(tmp_path)), OneThread()
    long, short, empty = loaded.texts(["a " * (PASS_TOKENS // 4 - 2), "b", ""])

    async def main():
        queue = EncoderQueue(loaded.encoder)
        with queue.submit(engine, "left", [long] * 9) as abandoned:
            pass
        with (
            queue.submit(engine, "busy", [long] * 20) as bulk,
            queue.submit(engine, "busy", [long] * 2) as later,
            queue.submit(engine, "busy", [short]) as question,
            queue.submit(engine, "other", [long] * 2) as other,
        ):
            await later.ended.wait()
        assert engine.passes[0] == [question, other, bulk, other, bulk]
        assert engine.passes[-1][-2:] == [later, later]
        assert not abandoned.rows
        # Each short text takes a whole page.
        with queue.submit(engine, "", [empty] * (2 * PASS_TEXTS + 1)) as many:
            await many.ended.wait()
        assert not many.error and len({row.tobytes() for row in many.rows}) == 1

    asyncio.run(main())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        "embedding": tiny_embedder(tmp_path_factory.mktemp("embedder"), dense=8),
        "rerank": tiny_reranker(tmp_path_factory.mktemp("reranker")),
    }


def _module(kind, path):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    ("task", "name", "change", "words"),
    [
        ("embedding", "config.json", {"model_type": "mpnet"}, "'mpnet'.*relative position"),
        ("embedding", "config.json", {"model_type": "llama"}, "not served as an encoder"),
        (
            "embedding",
            "config.json",
            {"position_embedding_type": "alibi"},
            "position_embedding_type",
        ),
        ("embedding", "config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("embedding", "config.json", {"num_attention_heads": 3}, "multiple of 3"),
        ("embedding", "config.json", {"quantization_config": {"bits": 4}}, "quantised"),
        (
            "embedding",
            "config.json",
            {"architectures": ["BertForSequenceClassification"]},
            "--rerank-model",
        ),
        ("embedding", "1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("embedding", "2_Dense/config.json", {"activation_function": "nn.GELU"}, "GELU"),
        (
            "embedding",
            "config_sentence_transformers.json",
            {"default_prompt_name": "no"},
            "lacks 'no'",
        ),
        ("embedding", "modules.json", [_module("Transformer", ""), _module("LSTM", "1")], "LSTM"),
        ("embedding", "modules.json", [_module("Transformer", "../other")], "own"),
        ("embedding", "modules.json", [7], "wrong value"),
        ("rerank", "config.json", {"architectures": ["BertModel"]}, "not a cross-encoder"),
        ("rerank", "config.json", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ("rerank", "config.json", {"sentence_transformers": {"activation_fn": "nn.Tanh"}}, "Tanh"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(saved, task, name, change, words):
    path, choice = saved[task] / name, EncoderChoice(task, str(saved[task]))
    find_encoder(choice, weights=True)
    before = json.loads(path.read_text())
    write_json(path, change if isinstance(change, list) else before | change)
    try:
        with pytest.raises(StartupError, match=f"^--{task}-model .*{words}"):
            find_encoder(choice, weights=True)
    finally:
        write_json(path, before)


def test_the_length_limit_and_lowercasing_are_the_checkpoints(tmp_path):
    folder = tiny_embedder(tmp_path)
    assert len(Loaded("embedding", folder).texts(TEXTS)[-1].tokens) == MAX_TOKENS
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    write_json(folder / "tokenizer.json", tokenizer | {"normalizer": None})
    cased = Loaded("embedding", folder)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 9, "do_lower_case": True})
    lowered = Loaded("embedding", folder)
    assert len(lowered.texts(TEXTS)[-1].tokens) == 9
    assert lowered.texts(["A"]) == cased.texts(["a"]) != cased.texts(["A"])
    assert lowered.status.weights != cased.status.weights
