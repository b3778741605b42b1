"""/tokenize, /detokenize, /version, /openapi.json, and calls from other origins."""

import json

import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

import kvrelay
from common.machine.errors import StartupError
from router_svc.api.http.origins import open_to_origins
from tests.chat_models import WEATHER
from tests.cluster.harness import TINY_CONTEXT, wait_for
from tests.cluster.test_http import CHAT
from tests.cluster.test_options import EVERY_OPTION, post
from tests.tiny_models import BOS

ORIGIN = "https://app.example.com"
ALLOW = "Access-Control-Allow-Origin"


def test_tokenize_and_detokenize_are_each_others_inverse(cluster):
    text = "a é\n😀"
    answer = post(cluster, "/tokenize", model="tiny", prompt=text, return_token_strs=True)
    ids, token_strs = answer.pop("tokens"), answer.pop("token_strs")
    assert answer == {"count": 10, "max_model_len": TINY_CONTEXT}
    assert (ids, token_strs[:3]) == (cluster.client.tokenize(text), ["<s>", "a", "Ġ"])
    assert token_strs == cluster.client.token_strs(ids)
    assert post(cluster, "/detokenize", tokens=ids) == {"prompt": f"<s>{text}"}
    assert post(cluster, "/detokenize", tokens=ids[1:-1]) == {"prompt": "a é\n\ufffd"}
    assert post(cluster, "/detokenize", tokens=[]) == {"prompt": ""}
    empty = post(cluster, "/tokenize", prompt="")
    assert (empty["tokens"], empty["token_strs"]) == ([BOS], None)
    with_tools = post(cluster, "/tokenize", messages=CHAT, tools=[WEATHER])["tokens"]
    assert (
        with_tools
        == cluster.client.tokenize(CHAT, tools=[WEATHER])
        != cluster.client.tokenize(CHAT)
    )


@pytest.mark.parametrize(
    ("route", "body", "status", "field"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "Hi", "messages": CHAT}, 400, "prompt"),
        ("/tokenize", {"messages": CHAT, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/tokenize", {"prompt": "Hi", "model": "other"}, 404, None),
        ("/detokenize", {}, 400, "tokens"),
        ("/detokenize", {"tokens": [258]}, 400, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1], "model": "other"}, 404, None),
    ],
)
def test_refusal_names_the_field(cluster, route, body, status, field):
    response = cluster.http(route, body)
    error = json.loads(response.text)["error"]
    assert (response.status, error["param"]) == (status, field)
    assert field is None or field in error["message"]


def test_version_is_the_packages(cluster):
    assert json.loads(cluster.http("/version").text) == {"version": kvrelay.__version__}


def test_openapi_document_is_valid_and_describes_what_is_served(cluster):
    document = json.loads(cluster.http("/openapi.json").text)
    OpenAPIV31SpecValidator(document).validate()
    paths = document["paths"]
    assert {"/tokenize", "/v1/responses", "/v1/models/{name}", "/openapi.json"} <= paths.keys()

    content = paths["/v1/chat/completions"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid({"messages": CHAT, "tools": [WEATHER], "user": "me"} | EVERY_OPTION)
    assert not is_valid({"messages": [{"content": "Hi"}]})
    assert not is_valid({"messages": CHAT, "tool_choice": "sometimes"})


def test_other_origins_are_not_let_in_by_default(cluster):
    asking = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
    assert not cluster.http("/v1/completions", None, asking, "OPTIONS").getheader(ALLOW)
    assert not cluster.http("/v1/models", None, asking).getheader(ALLOW)


def test_allowed_origin_can_read_replies_streams_and_errors(cluster, launch):
    origins, peers = f"http://localhost:3000, {ORIGIN.upper()}:443", cluster.worker("decode")
    router = launch.router(allowed_origins=origins, api_key="secret", peers=peers["address"])
    wait_for(lambda: router.readiness() == 200, "/ready")
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    preflight = router.http("/v1/completions", None, asking | {"Origin": ORIGIN}, "OPTIONS")
    assert (preflight.status, preflight.getheader(ALLOW)) == (200, ORIGIN)
    assert preflight.getheader("Access-Control-Allow-Headers") == "x-api-key"
    other = router.http("/v1/completions", None, asking | {"Origin": f"{ORIGIN}.org"}, "OPTIONS")
    assert (other.status, other.getheader(ALLOW)) == (400, None)

    key = {"Authorization": "Bearer secret"}
    for route, body, headers, status in [
        ("/v1/completions", {"prompt": "Hi", "stream": True}, key, 200),
        ("/v1/completions", {"prompt": ""}, key, 400),
        ("/nowhere", None, key, 404),
        ("/tokenize", {"prompt": "Hi"}, {}, 401),
        ("/detokenize", {"tokens": []}, {}, 401),
    ]:
        response = router.http(route, body, headers | {"Origin": ORIGIN})
        assert (response.status, response.getheader(ALLOW)) == (status, ORIGIN)
        assert "X-Request-Id" in response.getheader("Access-Control-Expose-Headers")


@pytest.mark.parametrize(
    "origin",
    ["example.com", f"{ORIGIN}/", "https://*.example.com", '["*"]', "null", f"{ORIGIN}:99999"],
)
def test_malformed_origin_is_refused(origin):
    with pytest.raises(StartupError, match="which is no origin"):
        open_to_origins(None, f"{ORIGIN},{origin}")


@pytest.mark.slow
def test_serve_does_not_start_with_a_malformed_origin(launch):
    process = launch.serve(allowed_origins="example.com", wait=False).process
    assert process.popen.wait(120) != 0
    assert "'example.com', which is no origin" in process.log and "Traceback" not in process.log
