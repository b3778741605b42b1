"""What is read from a model's folder, and what is refused."""

import pytest

from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.generation import configured_end_tokens
from common.model.identity import spec_identity
from common.model.lookup import find_model

CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def test_options_left_out_mean_what_they_do_in_transformers():
    from transformers import LlamaConfig

    options = {name: value for name, value in CONFIG.items() if name != "model_type"}
    assert read_spec(CONFIG) == read_spec(LlamaConfig(**options).to_dict())


@pytest.mark.parametrize("older", [{}, {"rotary_pct": 0.5, "rotary_emb_base": 500}])
def test_gpt_neox_reads_its_older_options_as_transformers_does(older):
    from transformers import GPTNeoXConfig

    options = {name: value for name, value in CONFIG.items() if name != "model_type"} | older
    spec = read_spec(options | {"model_type": "gpt_neox"})
    assert spec == read_spec(GPTNeoXConfig(**options).to_dict())
    assert spec.mixers[0].rope_dim == (8 if older else 4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'.*llama"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function.*gelu_new"),
        ({"model_type": "gpt_neox", "hidden_act": "relu"}, "hidden_act.*relu"),
        ({"model_type": "gpt_neox", "rotary_pct": 0.2}, "rope covers 0.2 of a head of 16.*even"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": "100"}, "vocab_size"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic.*cached keys.*yarn"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope.*linear"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        read_spec(CONFIG | change)


@pytest.mark.parametrize("missing", [name for name in CONFIG if name != "model_type"])
def test_missing_size_is_named(missing):
    with pytest.raises(StartupError, match=missing):
        read_spec({name: value for name, value in CONFIG.items() if name != missing})


def test_identity_covers_only_what_changes_the_arithmetic():
    identity = spec_identity(read_spec(CONFIG))
    assert spec_identity(read_spec(CONFIG | {"transformers_version": "9"})) == identity
    for change in ({"rope_theta": 5}, {"rms_norm_eps": 0.1}, {"tie_word_embeddings": True}):
        assert spec_identity(read_spec(CONFIG | change)) != identity


def test_context_may_be_lowered_but_not_raised():
    spec = read_spec(CONFIG)
    assert [spec.context_within(length) for length in (None, 100, 2048)] == [2048, 100, 2048]
    with pytest.raises(StartupError, match=r"2,049.*2,048"):
        spec.context_within(2049)


@pytest.mark.parametrize(("content", "problem"), [("{", "not valid JSON"), ("[]", "JSON object")])
def test_broken_config_is_named(tmp_path, content, problem):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(StartupError, match=f"config.json.*{problem}"):
        ModelFiles(tmp_path, "").json("config.json")


@pytest.mark.parametrize("given", ["2.0", '"2"', "[1, null]"])
def test_end_token_that_is_no_id_is_refused_by_name(tmp_path, given):
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {given}}}')
    with pytest.raises(StartupError, match=r"generation_config\.json has a wrong eos_token_id"):
        configured_end_tokens(ModelFiles(tmp_path, ""))


def test_missing_folder_or_shard_is_named(tmp_path):
    with pytest.raises(StartupError, match="no model folder"):
        find_model(str(tmp_path / "absent"), None, weights=True)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "second"}}')
    with pytest.raises(StartupError, match="second is missing"):
        find_model(str(tmp_path), None, weights=True).weight_files()
