"""Tokenizers that are rebuilt from GGUF metadata, loaded as a router loads them."""

import json
from functools import cache

import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.gguf.pretokenizers import PRETOKENIZERS
from common.model.gguf.tokenizer import tokenizer_files
from router_svc.preprocess.vocabulary import Vocabulary
from tests.quantization.gguf_metadata import GGUF_FAMILIES

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
BOS, EOS, THINK, A = 0, 1, 2, 3 + BYTES.index("a")
TEXTS = [
    "the cat sat on the mat, and they'll  sit   there\n\n  until 20245",
    "Привет, мир! 你好世界 مرحبا ١٢٣ नमस्ते 👩‍👩‍👧 cafe\u0301",
    " ",
]


def keyed(**values):
    """None leaves an entry out."""
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def byte_level(words=(), padding=0, **changes):
    texts = ["<s>", "</s>", "<think>", *BYTES, *words]
    kinds = [CONTROL, CONTROL, USER_DEFINED] + [NORMAL] * (len(texts) - 3)
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": texts + [f"[PAD{len(texts) + n}]" for n in range(padding)],
        "token_type": kinds + [UNUSED] * padding,
        "merges": [],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return keyed(**values | changes)


def sentencepiece(pieces, **changes):
    """`pieces` gives each its score."""
    values = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(pieces),
        "scores": [0.0] * 259 + list(pieces.values()),
    }
    return keyed(**values | changes)


def backend(metadata):
    return Tokenizer.from_str(tokenizer_files(metadata)["tokenizer.json"].decode())


def pieces_of(metadata, text):
    return backend(metadata).encode(text, add_special_tokens=False).tokens


def folder_of(folder, metadata, family="llama"):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    for name, content in tokenizer_files(metadata).items():
        (folder / name).write_bytes(content)
    return ModelFiles(folder, "")


@cache
def trained():
    """A tokenizer of SmolLM's kind, and its metadata."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<think>"], initial_alphabet=BYTES, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    words, merges = list(model["vocab"])[259:], list(map(" ".join, model["merges"]))
    return tokenizer, byte_level(words, pre="smollm", merges=merges)


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_beside_any_familys_config_it_tokenizes_as_the_original(tmp_path, family):
    original, metadata = trained()
    loaded = folder_of(tmp_path, metadata, family).load_tokenizer()
    assert [loaded.encode(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
    assert [loaded.decode(loaded.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| getURL| 12345|!|\n|\n|中文a"),
        ("smollm", "I|'|LL| getURL| |1|2|3|4|5|!|\n|\n|中文a"),
        ("llama-bpe", "I|'LL| getURL| |123|45|!\n\n|中文a"),
        ("qwen2", "I|'LL| getURL| |1|2|3|4|5|!\n\n|中文a"),
        ("gpt-4o", "I'LL| get|URL| |123|45|!\n\n|中文a"),
        ("tekken", "I|'LL| get|URL| |1|2|3|4|5|!\n\n|中文a"),
        ("deepseek-v3", "I|'LL| getURL| |123|45|!\n\n|中文|a"),
        ("deepseek-llm", "I|'|LL| getURL| |12345|!|\n|\n|中文|a"),
        ("deepseek-coder", "I|'|LL| getURL| |1|2|3|4|5|!|\n|\n|中文|a"),
    ],
)
def test_each_kind_cuts_words_in_its_own_way(pre, words):
    text = words.replace("|", "")
    cuts = backend(byte_level(pre=pre)).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words.split("|")


def test_no_kind_loses_text():
    for pre in {kind: name for name, kind in PRETOKENIZERS.items()}.values():
        tokenizer = backend(byte_level(pre=pre, **{"normalizer.nfc": False}))
        assert [tokenizer.decode(tokenizer.encode(text).ids) for text in TEXTS] == TEXTS, pre


def test_llama_3_takes_a_whole_word_that_no_merge_makes():
    assert pieces_of(byte_level(["ab"], pre="llama-bpe"), "ab") == ["ab"]
    assert pieces_of(byte_level(["ab"], pre="dbrx"), "ab") == ["a", "b"]


def test_qwen_composes_accents_and_only_qwen_3_5_keeps_other_marks_in_a_word():
    for pre, same in (("qwen2", True), ("gpt-2", False)):
        metadata = byte_level(pre=pre)
        assert (pieces_of(metadata, "e\u0301") == pieces_of(metadata, "\u00e9")) == same
    for pre, count in (("qwen35", 1), ("qwen2", 3)):
        assert len(backend(byte_level(pre=pre)).pre_tokenizer.pre_tokenize_str("नमस्ते")) == count


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [A]),
        ({"add_bos_token": True}, [BOS, A]),
        ({"add_eos_token": True}, [A, EOS]),
        ({"pre": "llama-bpe"}, [BOS, A]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [A]),
    ],
)
def test_bos_and_eos_follow_the_file_or_else_its_kind(tmp_path, changes, expected):
    assert folder_of(tmp_path, byte_level(**changes)).load_tokenizer().encode("a") == expected


def test_replies_hide_control_tokens_and_padding_but_no_others(tmp_path):
    metadata = byte_level(padding=2, padding_token_id=A)
    loaded = folder_of(tmp_path, metadata).load_tokenizer()
    tokens = loaded.encode("<s><think>a</s>")
    assert tokens == [BOS, THINK, A, EOS]
    assert loaded.decode(tokens, skip_special_tokens=True) == "<think>a"
    vocabulary = Vocabulary(ModelFiles(tmp_path, ""))
    assert (vocabulary.special_tokens, vocabulary.eos_token_id) == ({BOS, EOS}, EOS)
    assert (vocabulary.added_token("<think>"), vocabulary.token_bytes(260)) == (THINK, b"")


def test_a_file_without_token_types_still_has_its_end_token():
    assert pieces_of(byte_level(token_type=None), "a</s>") == ["a", "</s>"]


def test_sentencepiece_merges_by_score_and_then_by_id():
    letters = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0}
    for ab, bc, expected in ((-1, -2, "▁ ab c"), (-2, -1, "▁ a bc"), (-9, -9, "▁ a bc")):
        assert pieces_of(sentencepiece(letters | {"bc": bc, "ab": ab}), "abc") == expected.split()


def test_sentencepiece_gives_a_space_to_the_word_before_it_joins_spaces():
    metadata = sentencepiece(dict.fromkeys(["▁▁", "▁a", "▁", "a"], -1000.0))
    assert pieces_of(metadata, "a  a") == ["▁a", "▁", "▁a"]


def test_sentencepiece_prefixes_a_space_unless_the_file_says_not_to():
    pieces = {"▁a": -1.0, "▁": -2.0, "a": -3.0}
    assert backend(sentencepiece(pieces)).encode("a</s>a").tokens == ["<s>", "▁a", "</s>", "▁a"]
    assert pieces_of(sentencepiece(pieces, add_space_prefix=False), "a a") == ["a", "▁a"]


def test_only_phi_3s_markers_swallow_spaces():
    metadata = sentencepiece({"▁": -1.0})
    assert pieces_of(metadata, "</s>\n") == ["</s>", "▁", "<0x0A>"]
    assert backend(metadata | {"general.name": "Phi-3 mini"}).encode("</s>\n").ids == [1, 2]


def test_gemma_4_has_listed_merges_and_byte_fallback():
    pieces = dict.fromkeys(["▁", "a", "▁a", "aa"], 0.0)
    metadata = sentencepiece(pieces, model="gemma4", merges=["▁ a"], bos_token_id=1, scores=None)
    assert backend(metadata).encode("aa a!").tokens == ["<s>", "a", "a", "▁a", "<0x21>"]


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_the_router_and_llguidance_read_the_same_bytes(tmp_path, model):
    spaced = sentencepiece({"▁a": -1.0, "▁": -2.0, "a": -3.0}, add_space_prefix=False)
    metadata = trained()[1] if model == "gpt2" else spaced
    vocabulary, text = Vocabulary(folder_of(tmp_path, metadata)), "a a " + TEXTS[1]
    tokens = backend(metadata).encode(text, add_special_tokens=False).ids
    grammar = LLTokenizer(backend(metadata).to_str(), eos_token=vocabulary.eos_token_id)
    assert b"".join(map(vocabulary.token_bytes, tokens)) == text.encode()
    assert grammar.decode_bytes(tokens) == text.encode()


@pytest.mark.parametrize("tool_use", ["", "tools"])
def test_chat_templates_are_chosen_by_name_and_see_the_special_tokens(tmp_path, tool_use):
    default = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    templates = {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": tool_use}
    vocabulary = Vocabulary(folder_of(tmp_path, byte_level() | templates))
    assert vocabulary.chat_template(with_tools=True) == (tool_use or default)
    template, turns = vocabulary.chat_template(with_tools=False), [{"role": "user", "content": "é"}]
    assert vocabulary.apply_template(template, turns, None, {}) == "<s>é</s>"


@pytest.mark.parametrize("metadata", [{}, keyed(model="none"), keyed(model="no_vocab")])
def test_a_file_without_a_tokenizer_gives_no_files(metadata):
    assert tokenizer_files(metadata | {"general.architecture": "llama"}) == {}


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (byte_level(model="bert"), "model is 'bert'"),
        (byte_level(model=None), "lacks tokenizer.ggml.model"),
        (byte_level(pre="novel"), "pre is 'novel'"),
        (byte_level(pre=None), "does not say how text is cut"),
        (byte_level(pre="default"), "does not say how text is cut"),
        (byte_level(tokens="abc"), "tokens should be of type list, not str"),
        (byte_level(tokens=["a", 1]), "tokens should hold only values of type str"),
        (keyed(model="gpt2", tokens=[]), "has no tokens"),
        (byte_level(["a"]), f"tokens {A} and 259 are both 'a'"),
        (byte_level(token_type=[1]), "has 1 values for 259 tokens"),
        (byte_level(token_type=[9] * 259), "unknown type 9"),
        (byte_level(merges=None), "lacks tokenizer.ggml.merges"),
        (byte_level(merges=["a b"]), "merge 'a b'"),
        (byte_level(["abc"], merges=["ab c"]), "merge 'ab c'"),
        (byte_level(eos_token_id=259), "eos_token_id is 259, but there are 259 tokens"),
        (byte_level(eos_token_id=True), "should be of type int, not bool"),
        (byte_level(add_bos_token=True, bos_token_id=None), "lacks tokenizer.ggml.bos_token_id"),
        (byte_level() | {"tokenizer.chat_template": 1}, "chat_template should be of type str"),
        (sentencepiece({}, scores=None), "lacks tokenizer.ggml.scores"),
        (sentencepiece({"a": float("nan")}), "NaN"),
        (sentencepiece({}, remove_extra_whitespaces=True), "remove_extra_whitespaces"),
        (sentencepiece({}, model="gemma4", **{"metaspace.prepend_scheme": "first"}), "scheme"),
    ],
)
def test_what_is_unknown_or_damaged_is_refused_with_a_way_out(metadata, cause):
    with pytest.raises(StartupError, match=f"{cause}.*pass --tokenizer"):
        tokenizer_files(metadata)
