"""Finding a GGUF model on disk and on the hub, and what a router makes of it."""

import shutil
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from gguf import TokenType
from huggingface_hub import constants, hf_api

from common.cluster.settings import EngineSettings, ModelSettings, RouterSettings
from common.engine.runner.stored_model import open_model
from common.machine.errors import StartupError
from common.model.gguf.file_names import choose_model, projector_names
from common.model.gguf.generation import read_generation_config
from common.model.gguf.header import Header
from common.model.gguf.weights import describe
from common.model.lookup import find_model
from common.model.text import text_digests
from kvrelay_cli.cluster_plan import fetch_model
from kvrelay_cli.download import download
from router_svc.preprocess.served_model import load_served_model
from tests.cluster.mock_hub import COMMIT, mock_hub
from tests.engine.decoders import LLAMA3_ROPE
from tests.quantization.gguf_models import tiny_gguf, write_tiny_gguf
from tests.tiny_models import CHAT_TEMPLATE, EOS, byte_tokenizer, save_tiny_llama

NAMES = [
    *("m-BF16.gguf", "m-F16.gguf", "m.q4_k_m.gguf", "m-Q4_K_S.gguf", "m-Q6_K.gguf"),
    *("m-UD-Q6_K.gguf", "m-Q6_K_L.gguf", "mmproj-m-F16.gguf", "imatrix.gguf", "README.md"),
    *("Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("", "m.q4_k_m.gguf"),
        ("Q4_K_M", "m.q4_k_m.gguf"),
        ("f16", "m-F16.gguf"),
        ("UD-Q6_K", "m-UD-Q6_K.gguf"),
        ("m-Q6_K.gguf", "m-Q6_K.gguf"),
        ("Q6_K_L", "m-Q6_K_L.gguf"),
    ],
)
def test_a_tag_chooses_a_file(tag, chosen):
    assert choose_model("a/b", NAMES, tag) == chosen


def test_a_tag_may_name_a_subfolder():
    assert choose_model("a/b", NAMES, "Q8_0") == "Q8_0/m-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("names", "tag", "problem"),
    [
        (NAMES, "Q4_K", "no GGUF model for :Q4_K; .*: Q8_0/m-00001-of-00002.gguf, m-BF16.gguf"),
        (NAMES, "Q6_K", "several .*: m-Q6_K.gguf, m-UD-Q6_K.gguf$"),
        (NAMES[:2], "", "several .*: m-BF16.gguf, m-F16.gguf$"),
        (["README.md"], "Q8_0", "no GGUF model; leave out :Q8_0"),
    ],
)
def test_without_a_single_match_the_choices_are_listed(names, tag, problem):
    with pytest.raises(StartupError, match=problem):
        choose_model("a/b", names, tag)


def test_the_projector_with_the_models_name_and_the_nearest_type_comes_first():
    best_first = ["mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf", "mmproj-a-Q4_K_M.gguf"]
    names = [*sorted(best_first), "m-Q4_K_M.gguf", "elsewhere/mmproj-m-Q4_K_M.gguf"]
    assert projector_names("m-Q4_K_M.gguf", names) == best_first


def served(model, **settings):
    return load_served_model(ModelSettings(str(model), **settings), RouterSettings())


def test_any_part_a_link_or_the_folder_finds_the_same_model(tmp_path):
    first = tiny_gguf("llama").write(tmp_path / "own" / "m-Q8_0.gguf", tensors_per_part=20)
    parts = sorted(first.parent.iterdir())
    (tmp_path / "latest.gguf").symlink_to(parts[1])
    for name in (*parts, tmp_path / "latest.gguf", first.parent, f"{first.parent}:q8_0"):
        files = find_model(str(name), None, weights=True)
        assert (files.fixed_location, files.weight_files()) == (first, parts)
    with pytest.raises(StartupError, match="there is no file at"):
        find_model(str(tmp_path / "absent.gguf"), None, weights=True)


def test_a_folders_own_checkpoint_is_preferred_unless_there_is_a_tag(tmp_path):
    path = write_tiny_gguf(tmp_path / "m-Q8_0.gguf")
    (tmp_path / "model.safetensors").touch()
    assert find_model(str(tmp_path), None, weights=True).location == tmp_path
    assert find_model(f"{tmp_path}:Q8_0", None, weights=True).location == path


def test_a_router_takes_its_template_end_tokens_and_defaults_from_the_file(tmp_path, caplog):
    file = tiny_gguf("llama", vocab_size=264).text
    file.metadata["tokenizer.ggml.tokens"][262] = "<|im_end|>"
    file.metadata |= {
        "tokenizer.ggml.eot_token_id": 260,
        "tokenizer.ggml.eom_token_id": 261,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.25,
        "general.sampling.mirostat": 2,
    }
    model = served(file.write(tmp_path / "m.gguf"))
    assert model.end_tokens == {EOS, 260, 261, 262}
    assert (model.defaults.top_k, model.defaults.repetition_penalty) == (20, 1.25)
    assert model.defaults.temperature == pytest.approx(0.6)
    assert model.vocabulary.chat_template(with_tools=False) == CHAT_TEMPLATE
    assert "general.sampling.mirostat" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "ends"),
    [
        ("llama", {"</s>", "<|end|>"}),
        ("gpt-oss", {"</s>", "<|return|>", "<|call|>"}),
        ("gemma4", {"<|end|>", "<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_end_markers_depend_on_the_architecture(architecture, ends):
    tokens = ["</s>", "<|end|>", "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"]
    metadata = {
        "general.architecture": architecture,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [TokenType.CONTROL] * 6 + [TokenType.USER_DEFINED],
    }
    found = read_generation_config(Header(metadata, {}))["eos_token_id"]
    assert {tokens[token] for token in found} == ends


def test_only_a_fitting_mmproj_file_gives_a_model_images(tmp_path, caplog):
    model = tiny_gguf("idefics3")
    path = model.write(tmp_path / "m.gguf")
    assert served(path).images
    assert "serving only text" not in caplog.text
    assert not served(write_tiny_gguf(tmp_path / "other.gguf")).images
    assert f"serving only text: {tmp_path}/mmproj-m.gguf is not used" in caplog.text
    model.projector.metadata["clip.vision.projection_dim"] = 128
    assert not served(model.write(path)).images


@pytest.fixture
def tokenizer(tmp_path):
    own = byte_tokenizer()
    own.chat_template = "another template"
    own.save_pretrained(tmp_path / "tokenizer")
    return str(tmp_path / "tokenizer")


def test_the_tokenizer_flag_replaces_one_that_cannot_be_rebuilt(tmp_path, tokenizer):
    file = tiny_gguf("llama").text
    file.metadata["tokenizer.ggml.model"] = "rwkv"
    path = file.write(tmp_path / "m.gguf")
    with pytest.raises(StartupError, match=r"m\.gguf.*--tokenizer"):
        served(path)
    model = served(path, tokenizer=tokenizer)
    assert model.vocabulary.chat_template(with_tools=False) == "another template"
    with pytest.raises(StartupError, match=r"--tokenizer .* has no tokenizer files"):
        served(path, tokenizer=str(tmp_path))


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path, tokenizer):
    folder = save_tiny_llama(tmp_path / "model", vocab_size=200, bos_token_id=1, eos_token_id=2)
    with pytest.raises(StartupError, match="--tokenizer has 256 tokens, and this model only 200"):
        served(folder, tokenizer=tokenizer)


def test_a_link_to_itself_is_refused(tmp_path):
    (tmp_path / "loop.gguf").symlink_to("loop.gguf")
    with pytest.raises(StartupError, match=r"loop\.gguf"):
        find_model(f"{tmp_path}:loop.gguf", None, weights=False)


def test_a_quantised_file_is_refused_for_quantising_before_its_download(hub, repository):
    with hub(repository), pytest.raises(StartupError, match=r"quantised already \(Q8_0\)"):
        download(ModelSettings("test/open:Q8_0", quantization="q4_0"))


def test_the_tokenizer_flag_applies_to_a_folder_too(tmp_path, tokenizer):
    folder = save_tiny_llama(tmp_path / "model")
    plain, replaced = served(folder), served(folder, tokenizer=tokenizer)
    assert replaced.vocabulary.chat_template(with_tools=False) == "another template"
    assert replaced.text.chat_template != plain.text.chat_template
    assert replaced.text.vocabulary == plain.text.vocabulary


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    large = tiny_gguf("llama", ("F32",), width=256, rope_parameters=LLAMA3_ROPE)
    large.write(folder / "m-F32.gguf")
    tiny_gguf("idefics3").write(folder / "Q8_0" / "m-Q8_0.gguf", tensors_per_part=20)
    shutil.move(folder / "Q8_0" / "mmproj-m-Q8_0.gguf", folder)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points this process's hub client at a mock, with empty caches."""

    @contextmanager
    def serve(folder, **options):
        sent = Counter()
        with mock_hub(folder, sent=sent, **options) as url:
            template = url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "ENDPOINT", url)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
            monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
            monkeypatch.setattr(hf_api.api, "endpoint", url)
            yield sent

    return serve


def test_a_router_fetches_only_headers_and_only_once(hub, repository, tmp_path, monkeypatch):
    with hub(repository) as sent:
        model = served("test/open:F32")
        assert model.revision == COMMIT
        assert sent.keys() == {"m-F32.gguf"}
        assert sent.total() < (repository / "m-F32.gguf").stat().st_size / 3
        for chunk in (tmp_path / "assets").rglob("*.chunk"):
            chunk.write_bytes(chunk.read_bytes()[:-1])
        once = sent.total()
        assert served("test/open:F32").text == model.text
        assert sent.total() == 2 * once
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert served("test/open:F32").text == model.text
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        find_model("test/open:F32", None, weights=True)


@pytest.mark.parametrize("ranges", [True, False])
def test_headers_on_the_hub_describe_the_same_model_as_the_file(hub, repository, ranges):
    with hub(repository, ranges=ranges):
        remote = describe(find_model("test/open:F32", None, weights=False).gguf)
    assert remote == describe(find_model(str(repository / "m-F32.gguf"), None, weights=True).gguf)
    assert np.max(remote[0].mixers[0].rope.scaling.divisors) == pytest.approx(8)


@pytest.mark.parametrize("partly_cached", [False, True])
def test_a_mirror_whose_model_info_is_stale_serves_its_current_commit(
    hub, tmp_path, monkeypatch, partly_cached
):
    save_tiny_llama(tmp_path / "model")
    if partly_cached:  # as transformers leaves it
        (stale := tmp_path / "hub/models--test--open/snapshots" / ("0" * 40)).mkdir(parents=True)
        shutil.copy(tmp_path / "model/config.json", stale)
    with hub(tmp_path / "model", reported="0" * 40):
        files = find_model("test/open", None, weights=True)
    assert files.revision == COMMIT
    assert files.has_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("test/open", None, weights=True).folder == files.folder


def test_download_fetches_one_models_parts_and_its_projector(hub, repository, capsys, monkeypatch):
    with hub(repository) as sent:
        download(ModelSettings("test/open"))
        with pytest.raises(StartupError, match=r"no GGUF model for :Q2_K.*m-F32\.gguf"):
            download(ModelSettings("test/open:Q2_K"))
    assert capsys.readouterr().out.endswith(f"{COMMIT}/Q8_0/m-Q8_0-00001-of-00002.gguf\n")
    assert "m-F32.gguf" not in sent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(find_model("test/open:Q8_0", None, weights=True).weight_files()) == 3


def test_a_clusters_children_find_the_same_model_without_the_hub(
    hub, repository, tmp_path, tokenizer
):
    for path in (tmp_path / "tokenizer").iterdir():
        shutil.copy(path, tmp_path)
    shutil.copytree(repository, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["m-F32.gguf"])
    engine = EngineSettings(cache_dir=str(tmp_path / "cache"))
    with hub(tmp_path):
        model = ModelSettings("test/open:Q8_0", tokenizer="test/open")
        local, _, stored = fetch_model(model, engine)
    files = find_model(local.model, None, weights=True, tokenizer=local.tokenizer)
    assert (local.name, files.revision) == ("test/open:Q8_0", COMMIT)
    assert (spec := stored.spec).vision
    assert open_model(files, tmp_path / "cache").digest == stored.digest
    own = find_model(local.model, None, weights=True)
    assert text_digests(files, spec)["chat_template"] != text_digests(own, spec)["chat_template"]
