"""A model starts from whichever tokenizer files, templates and shards its makers published."""

import asyncio
import json
import shutil
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import MistralConfig

from common.cluster.settings import ModelSettings, RouterSettings
from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.lookup import find_model
from router_svc.preprocess.served_model import load_served_model
from router_svc.preprocess.vocabulary import Vocabulary
from tests.chat_families import QUESTION, TURNS
from tests.quantization.test_gguf_lookup import hub  # noqa: F401 (a fixture)
from tests.tiny_models import CHAT_TEMPLATE, byte_tokenizer

MISTRALS = files("mistral_common") / "data"
VERSION_3 = "mistral_instruct_tokenizer_240323.model.v3"
TEXT = "Hello  world, é 水\n\n    x = 12345"


@pytest.fixture
def folder(tmp_path):
    MistralConfig(vocab_size=32_768).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def write_small_tekken(folder):
    """Nemo's, cut to its first tokens, since converting all takes seconds."""
    tekken = json.loads((MISTRALS / "tekken_240718.json").read_bytes())
    tekken["config"] |= {"default_vocab_size": 3000, "num_vocab_tokens": 2000}
    (path := folder / "tekken.json").write_text(
        json.dumps(tekken | {"vocab": tekken["vocab"][:2000]})
    )
    return path


def served(folder, **flags):
    return load_served_model(ModelSettings(str(folder)), RouterSettings(**flags))


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model", "tokenizer.model.v3"])
def test_only_mistrals_own_file_gives_the_tokens_that_mistrals_library_does(folder, name):
    source = write_small_tekken(folder) if name == "tekken.json" else MISTRALS / VERSION_3
    if name != "tekken.json":
        shutil.copy(source, folder / name)
    model, theirs = served(folder), MistralTokenizer.from_file(str(source))
    vocabulary, plain = model.vocabulary, theirs.instruct_tokenizer.tokenizer
    tokens = asyncio.run(vocabulary.encode(TEXT, from_template=False))
    assert (tokens, model.end_tokens) == (plain.encode(TEXT, True, False), {plain.eos_id})
    if name != "tokenizer.model":  # that name does not say which version's template to use
        template = vocabulary.chat_template(with_tools=False)
        prompt = vocabulary.apply_template(template, QUESTION, None, {})
        expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=QUESTION)).tokens
        assert asyncio.run(vocabulary.encode(prompt, from_template=True)) == expected


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "MistralCommonBackend"])
def test_tokenizer_json_is_used_where_there_is_also_a_tekken_json(folder, named):
    byte_tokenizer().save_pretrained(folder)
    (folder / "tekken.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    assert Vocabulary(ModelFiles(folder, "")).chat_template(with_tools=False) == CHAT_TEMPLATE


def test_named_templates_and_shards_of_any_name_are_downloaded(hub, folder):  # noqa: F811
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": TURNS}
    tokenizer.save_pretrained(folder)
    shards, unwanted = (
        ["weights-1.safetensors", "parts/2.safetensors"],
        ["parts/x.json", "x.safetensors"],
    )
    index = {"weight_map": dict(zip("ab", shards, strict=True))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "parts").mkdir()
    for name in shards + unwanted:
        (folder / name).write_text(name)
    with hub(folder) as sent:
        assert served("test/open").vocabulary.chat_template(with_tools=True) == TURNS
        assert not sent.keys() & shards
        assert find_model("test/open", None, weights=True).has_weights()
    assert not sent.keys() & unwanted


def test_chat_template_flag_replaces_every_template_and_changes_the_fingerprint(folder, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": CHAT_TEMPLATE}
    tokenizer.save_pretrained(folder)
    (path := tmp_path / "own.jinja").write_text(TURNS, "utf-8-sig")
    usual, replaced = served(folder), served(folder, chat_template=str(path))
    assert {replaced.vocabulary.chat_template(with_tools=each) for each in (False, True)} == {TURNS}
    assert replaced.text_digest != usual.text_digest
    assert replaced.text == usual.text  # or status would call the router's template outdated


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read: No such file"),
        (b"\xff", "is not UTF-8"),
        (b"\n{% for m in messages %}", "is not a Jinja template: line 2"),
        (b"", "never reads `messages`"),
    ],
)
def test_bad_chat_template_file_is_refused_at_the_start(folder, tmp_path, content, problem):
    byte_tokenizer().save_pretrained(folder)
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=f"--chat-template .*{problem}"):
        served(folder, chat_template=str(tmp_path / "own.jinja"))
