import json

import pytest

from common.cluster.more_models import MoreModels, check_names, settings_for
from common.cluster.settings import EngineSettings, ModelSettings, RouterSettings
from common.machine.errors import StartupError


def further(entry, first):
    (own,) = MoreModels(more_models=json.dumps([entry])).entries()
    return settings_for(own, first)


def test_a_further_model_inherits_limits_but_not_the_first_models_files():
    first = ModelSettings("a", "v1", "name", 99, "tokenizer", embedding_model="e")
    assert further({"model": "b"}, first) == ModelSettings("b", max_model_len=99)
    assert further({"model": "b", "max_model_len": None}, first) == ModelSettings("b")
    router = RouterSettings(chat_template="file", lora_modules="x=y", queue_timeout=5)
    assert further({"model": "b"}, router) == RouterSettings(queue_timeout=5)
    assert further({"model": "b", "queue_timeout": 7}, router).queue_timeout == 7
    for speculate, inherited in (("ngram", "ngram"), ("a/draft", "off")):
        assert further({"model": "b"}, EngineSettings(speculate=speculate)).speculate == inherited


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("[{", "not valid JSON"),
        ('{"model": "b"}', "list of objects"),
        ('["b"]', "list of objects"),
        ("[{}]", "needs a model"),
        ('[{"model": "b", "port": 1}]', "cannot set 'port'"),
        ('[{"model": 3}]', "model should be a valid string"),
        ('[{"model": "b", "max_model_len": 1}]', "max_model_len should be greater than"),
        ('[{"model": "b", "max_model_len": "9"}]', "max_model_len should be a valid integer"),
        ('[{"model": "b", "quantization": "q3"}]', "quantization should be 'q8_0' or 'q4_0'"),
        (json.dumps([{"model": "b"}] * 64), "at most 64 models"),
        ("no-such-file.json", "cannot read --more-models"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cause(flag, cause):
    with pytest.raises(StartupError, match=cause):
        for entry in MoreModels(more_models=flag).entries():
            settings_for(entry, ModelSettings())


def test_two_models_cannot_have_one_name():
    check_names([ModelSettings("a"), ModelSettings("a", served_model_name="b")])
    with pytest.raises(StartupError, match="two models are named 'b'"):
        check_names([ModelSettings("b"), ModelSettings("a", served_model_name="c,b")])
