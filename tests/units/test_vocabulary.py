"""Tokens to bytes, against the tokenizer's own decoding; and prompts to tokens."""

import asyncio

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast, Qwen2Config

from common.cluster.settings import ModelSettings, RouterSettings
from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.lookup import find_model
from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay.v1.inference_pb2 import GenerateRequest, Message, Sampling
from router_svc.preprocess.request import fit_length
from router_svc.preprocess.sampling_defaults import sampling_defaults
from router_svc.preprocess.served_model import ServedModel, load_served_model
from router_svc.preprocess.validation import resolve
from router_svc.preprocess.vocabulary import Vocabulary
from tests.tiny_models import BOS, EOS, byte_tokenizer

TEXTS = [
    "the cat",
    " the  cat\n\tsat ",
    "naïve café",
    "你好世界",
    "👩‍👩‍👧 😀",
    "a . b n't",
    "<0x41>",
]


def byte_fallback_tokenizer():
    """As Llama 2's: a space is U+2581, and a character with no token is spelled in bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁acehsté你", *map("".join, merges)]
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture(scope="module", params=["smollm2", "byte-fallback"])
def pair(request, tmp_path_factory):
    if request.param == "smollm2":
        files = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=False)
    else:
        files = ModelFiles(tmp_path_factory.mktemp("tokenizer"), "")
        byte_fallback_tokenizer().save_pretrained(files.folder)
    return Vocabulary(files), AutoTokenizer.from_pretrained(files.folder)


def continuation(tokenizer, ids):
    """What these tokens add to a text that has already begun."""
    ids = [tokenizer.convert_tokens_to_ids("a"), *ids]
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)[1:]


def test_every_token_has_the_bytes_that_the_tokenizer_decodes(pair):
    vocabulary, tokenizer = pair
    for token in range(len(tokenizer)):
        text = vocabulary.token_bytes(token).decode(errors="replace")
        assert text == continuation(tokenizer, [token])


@pytest.mark.parametrize("text", TEXTS)
def test_token_bytes_join_to_the_text(pair, text):
    vocabulary, tokenizer = pair
    ids = tokenizer.encode(text, add_special_tokens=False)
    joined = b"".join(map(vocabulary.token_bytes, ids)).decode()
    assert joined == continuation(tokenizer, ids)
    assert joined in (text, " " + text)


def test_decoding_each_token_alone_would_not_do(pair):
    _, tokenizer = pair
    assert "\ufffd" in "".join(tokenizer.decode([token]) for token in tokenizer.encode(TEXTS[4]))


def test_special_tokens_are_known_and_a_logit_without_a_token_has_no_text(pair):
    vocabulary, tokenizer = pair
    assert tokenizer.eos_token_id in vocabulary.special_tokens
    assert tokenizer.convert_tokens_to_ids("a") not in vocabulary.special_tokens
    assert vocabulary.token_bytes(len(tokenizer)) == b""


@pytest.mark.parametrize("repeats", [1, 200])
def test_short_and_long_texts_are_encoded_as_transformers_does(pair, repeats):
    vocabulary, tokenizer = pair
    text = "the cat 😀 " * repeats
    assert asyncio.run(vocabulary.encode(text, from_template=False)) == tokenizer.encode(text)


@pytest.mark.parametrize("text", TEXTS)
def test_decode_gives_the_text_that_transformers_does(pair, text):
    vocabulary, tokenizer = pair
    ids = tokenizer.encode(text)
    assert vocabulary.decode(ids) == tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def test_bad_word_is_spelled_with_a_space_and_without(pair):
    vocabulary, _ = pair
    texts = {b"".join(map(vocabulary.token_bytes, run)) for run in vocabulary.spellings("the cat")}
    assert {b"the cat", b" the cat"} <= texts


@pytest.mark.parametrize("text", TEXTS)
def test_continuation_gains_no_space(pair, text):
    vocabulary, tokenizer = pair
    alone = tokenizer.encode(text, add_special_tokens=False)
    ids = asyncio.run(vocabulary.as_continuation(text, alone))
    assert b"".join(map(vocabulary.token_bytes, ids)).decode() == text


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    """Resolves a request for a model with a token for each byte, and a context of 100."""
    files = ModelFiles(tmp_path_factory.mktemp("bytes"), "")
    byte_tokenizer().save_pretrained(files.folder)
    generation = {"temperature": 0.7, "min_p": 0.1, "suppress_tokens": [4], "stop_strings": "END"}
    defaults = sampling_defaults(generation | {"max_new_tokens": 30, "min_new_tokens": 3})
    model = ServedModel(
        ("tiny",), files, 258, 100, frozenset([EOS]), defaults, Vocabulary(files), None, ""
    )
    return lambda **fields: asyncio.run(resolve(GenerateRequest(**fields), model))


def test_chat_and_plain_prompts_both_have_one_bos(resolved):
    assert resolved(messages=[Message(role="user", content="hi")]).prompt.count(BOS) == 1
    assert resolved(prompt="hi").prompt.count(BOS) == 1
    # Control: the template's text, taken for a plain prompt, would have two.
    assert resolved(prompt="<s>user: hi").prompt.count(BOS) == 2


def test_zero_is_not_taken_for_unset(resolved):
    sampling = resolved(prompt="hi", sampling=Sampling(temperature=0, seed=0)).sampling
    assert (sampling.temperature, sampling.seed) == (0, 0)
    unset = [resolved(prompt="hi").sampling for _ in range(3)]
    assert unset[0].temperature == 0.7
    assert len({sampling.seed for sampling in unset}) > 1


def test_what_is_unset_comes_from_the_generation_config(resolved):
    unset = resolved(prompt="hi").sampling
    assert (unset.min_p, unset.suppress_tokens, unset.repetition_penalty) == (0.1, [4], 1)
    given = resolved(prompt="hi", sampling=Sampling(min_p=0, suppress_tokens=[5])).sampling
    assert (given.min_p, given.suppress_tokens) == (0, [5])
    assert resolved(prompt="hi", sampling=unset).sampling == unset


def test_lengths_and_stops_of_the_generation_config_give_way_to_the_request(resolved):
    def lengths(prompt=1, **sampling):
        request = resolved(prompt_token_ids=range(prompt), sampling=Sampling(**sampling))
        return request.sampling.min_tokens, fit_length(request, 100, "the context")

    assert (lengths(), lengths(prompt=90)) == ((3, 30), (3, 10))
    assert (lengths(max_tokens=50), lengths(max_tokens=2)) == ((3, 50), (2, 2))
    assert (lengths(min_tokens=0), lengths(min_tokens=40)) == ((0, 30), (40, 40))
    assert resolved(prompt="hi").sampling.stop == ["END"]
    assert resolved(prompt="hi", sampling=Sampling(stop=["x"])).sampling.stop == ["x"]


def test_whatever_of_the_generation_config_is_not_applied_is_named(caplog):
    sampling_defaults({"do_sample": True, "num_beams": 1, "min_length": 0, "pad_token_id": 2})
    assert not caplog.text
    sampling_defaults({"do_sample": False, "min_length": 9, "top_k": 5, "newly_invented": 0.5})
    assert "do_sample, min_length, newly_invented" in caplog.text


def test_field_of_a_newer_client_is_refused(resolved):
    newer = Sampling.FromString(b"\xf8\x01\x07")
    with pytest.raises(InvalidRequestError, match="field 31 of Sampling is not supported"):
        resolved(prompt="hi", sampling=newer)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("top_p", float("nan")),
        ("top_k", -2),
        ("max_tokens", 0),
        ("logprobs", 21),
        ("stop", [""]),
        ("stop_token_ids", [258]),
        ("suppress_tokens", [-1]),
        ("suppress_tokens", range(258)),
        ("min_p", float("nan")),
        ("min_p", 1.1),
        ("repetition_penalty", 0),
        ("repetition_penalty", float("nan")),
        ("frequency_penalty", 2.1),
        ("presence_penalty", float("-inf")),
        ("logit_bias", {258: 1}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", {1: 101}),
        ("min_tokens", -1),
        ("min_tokens", 100),
        ("n", 0),
        ("n", 129),
    ],
)
def test_bad_sampling_is_refused_by_field(resolved, field, value):
    with pytest.raises(InvalidRequestError, match=field):
        resolved(prompt="hi", sampling=Sampling(**{field: value}))


def test_prompt_beyond_the_context_is_refused_with_both_lengths_or_truncated(resolved):
    request = {"prompt_token_ids": range(91), "sampling": Sampling(max_tokens=10)}
    with pytest.raises(ContextLengthError, match=r"91 tokens plus max_tokens 10.*100"):
        resolved(**request)
    assert resolved(**request, truncate_prompt_tokens=-1).prompt == list(range(1, 91))


def test_tokenizer_that_loses_spaces_is_refused(tmp_path):
    tokenizer = byte_tokenizer()
    # As when a byte-level vocabulary is loaded as Llama 2's.
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="turns 'the cat sat on the mat' into 'thecatsat"):
        Vocabulary(ModelFiles(tmp_path, ""))


@pytest.mark.parametrize(
    ("left", "problem"), [(None, "has no tokenizer files"), ("vocab.json", "tokenizer in")]
)
def test_folder_without_its_tokenizer_is_refused(tmp_path, left, problem):
    Qwen2Config().save_pretrained(tmp_path)
    if left:
        (tmp_path / left).write_text("{}")
    with pytest.raises(StartupError, match=problem):
        load_served_model(ModelSettings(str(tmp_path)), RouterSettings())


def test_each_flag_that_changes_replies_changes_the_fingerprint(tmp_path):
    LlamaConfig(max_position_embeddings=100).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    def digest(most=None, **flags):
        model = ModelSettings(str(tmp_path), max_model_len=most)
        return load_served_model(model, RouterSettings(**flags)).text_digest

    assert digest() == digest(100) == digest(queue_timeout=1)
    others = [digest(50), digest(60), digest(corpus_chunk_tokens=8), digest(corpus_key_layers="0")]
    assert len({digest(), *others}) == 5


def test_template_may_be_in_a_processors_file(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "Hi"}')
    assert Vocabulary(ModelFiles(tmp_path, "")).chat_template(with_tools=False) == "Hi"
