"""The status page, in Chromium, when something is wrong."""

import re
from contextlib import closing

import psutil
import pytest
from playwright.sync_api import expect

from tests.cluster.harness import ENDLESS, KVRELAY, Cluster, as_flags, free_port, tokens, wait_for
from tests.deploy.browser import ask, browser, visit

__all__ = ["browser", "visit"]


def contrast(element):
    """WCAG's ratio between its text and its own background."""

    def luminance(style):
        colour = element.evaluate(f"each => getComputedStyle(each).{style}")
        assert colour.startswith("rgb("), f"{colour} is not opaque"
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        red, green, blue = (
            p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts
        )
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    darker, lighter = sorted(map(luminance, ("color", "backgroundColor")))
    return lighter / darker


@pytest.fixture(scope="module")
def decode(module_launch):
    return module_launch.service("decode")


@pytest.fixture(scope="module")
def cluster(module_launch, decode):
    return module_launch.router(peers=decode).wait_until_ready()


def test_page_says_that_nothing_can_be_served_without_decode(launch, visit):
    cluster = launch.router(peers=(address := launch.service("decode"))).wait_until_ready()
    page = visit(cluster)
    expect(page.locator(".router .card")).to_contain_text("ready")
    expect(page.locator("#trouble")).to_be_hidden()
    psutil.Process(cluster.worker("decode")["pid"]).kill()
    expect(page.locator("#trouble")).to_have_text(
        "Nothing can be served: no decode worker is ready."
    )
    expect(page.locator("#roles")).not_to_contain_text("ready")
    own = {"grpc_port": address.rpartition(":")[2], "kv_cache_memory": "8MiB"}
    launch.start(*KVRELAY, "decode", launch.model, *as_flags(**own, served_model_name="tiny"))
    cluster.wait_until_ready()
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator(".router .card")).to_contain_text("ready")


def test_nothing_looks_ready_or_running_once_the_router_is_gone(launch, decode, visit):
    cluster = launch.router(peers=decode).wait_until_ready()
    page = visit(cluster)
    with closing(cluster.client.stream(tokens(4), **ENDLESS)) as stream:
        wait_for(lambda: next(stream) and page.locator("#flow-replies.busy").count(), "tokens")
        cluster.process.close()
    expect(page.locator("#trouble")).to_contain_text("The router does not answer. Nothing can be")
    expect(page.locator("main")).not_to_contain_text(re.compile("ready|running"))
    expect(page.locator("#flows .busy")).to_have_count(0)
    expect(page.locator("#totals")).not_to_contain_text(re.compile(r"\d"))


def test_page_goes_on_looking_while_it_asks_for_a_key(launch, decode, visit, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-app app\n")
    ports = {"port": free_port(), "grpc_port": free_port()}
    command = (*KVRELAY, "router", launch.model, "--served-model-name", "tiny", "--peers", decode)
    router = launch.start(*command, *as_flags(**ports, api_keys_file=keys))
    cluster = launch.enter_context(closing(Cluster(router, **ports)))
    wait_for(lambda: cluster.readiness() == 200, "/ready")
    page = visit(cluster)
    expect(page.locator("#access")).to_contain_text("This server needs an API key.")
    page.fill("#key", "sk-app")
    page.press("#key", "Enter")
    expect(page.locator("#access")).to_contain_text("give an admin key")
    keys.write_text("sk-app app admin\n")
    expect(page.locator("#cluster")).to_be_visible()
    keys.write_text("sk-other app\n")
    expect(page.locator("#access")).to_contain_text("That key is not valid.")
    router.close()
    expect(page.locator("#trouble")).to_contain_text("The router does not answer.")
    launch.start(*command, *as_flags(**ports))
    expect(page.locator("#cluster")).to_be_visible(timeout=180_000)
    expect(page.locator("#access")).to_be_hidden()


FAILURES = {
    "no connection": (lambda route: route.abort(), "The router does not answer."),
    "a proxy's error": (
        lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
        "The router cannot be reached: something else answered, with status 502.",
    ),
}


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("failure", FAILURES)
def test_an_error_is_a_plain_sentence_in_high_contrast(cluster, visit, failure, scheme):
    page, (fail, sentence) = visit(cluster), FAILURES[failure]
    page.emulate_media(color_scheme=scheme)
    page.route("**/*", fail)
    ask(page, "Hi")
    for place in map(page.locator, ("#trouble", "#reply-note")):
        expect(place).to_have_text(re.compile(f"^{re.escape(sentence)}"))
        assert contrast(place) >= 7
    page.unroute("**/*")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_refusal_and_a_broken_stream_are_sentences(cluster, visit):
    page = visit(cluster)
    ask(page, "Hi", max_tokens=10_000_000)
    note = page.locator("#reply-note")
    expect(note).to_have_text(re.compile(r"^The request was refused: .*exceeds.*\.$"))
    event = 'data: {"choices": [{"text": "Once"}]}\n\n'
    page.route("**/v1/completions", lambda route: route.fulfill(body=event))
    ask(page, "Hi")
    expect(note).to_have_text("The connection closed before the reply ended.")
