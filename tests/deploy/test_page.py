"""The status page, in Chromium."""

import json
import re
from contextlib import closing

import psutil
import pytest
from playwright.sync_api import expect

import kvrelay
from tests.cluster.harness import ENDLESS, Cluster, as_flags, free_port, tokens, wait_for
from tests.cluster.harness import KVRELAY as COMMAND
from tests.deploy.browser import ask, browser, visit
from tests.tiny_adapters import save_adapter

__all__ = ["browser", "visit"]

MARKUP = "<img src=x onerror=window.hacked=1>"


@pytest.fixture(scope="module")
def cluster(module_launch):
    return module_launch.serve(served_model_name=MARKUP)


def test_cluster_is_drawn_with_its_load_and_flow(cluster, visit):
    page = visit(cluster)
    for worker in cluster.workers():
        expect(page.locator(f".column.{worker['role']} .card")).to_contain_text(worker["id"])
    expect(page.locator("#flow-replies")).not_to_contain_class("busy")
    with closing(cluster.client.stream(tokens(400), **ENDLESS, request_id="endless")) as stream:

        def flows():
            for _ in range(50):
                next(stream)
            return page.locator("#flow-replies.busy").count()

        wait_for(flows, "the flow of tokens")
        expect(page.locator(".row", has_text="endless")).to_contain_text("running")
    expect(page.locator(".row", has_text="endless")).to_contain_text("cancelled")
    expect(page.locator("#flow-replies")).not_to_contain_class("busy")


def test_timeline_shows_layers_moving_while_prefill_runs(cluster, visit):
    cluster.client.generate(tokens(16_000), max_tokens=2, request_id="long")
    cluster.client.generate(tokens(400), max_tokens=2, request_id="later")
    page = visit(cluster)
    expect(page.locator("#detail b")).to_have_text("later")
    page.locator(".row", has_text="long").dispatch_event("click")
    expect(page.locator("#detail b")).to_have_text("long")
    expect(page.locator("#detail")).to_contain_text("of it during prefill")
    band, pulls = page.evaluate("""() => {
        const boxes = (kind) => [...document.querySelectorAll(`#detail rect.${kind}`)]
            .map((rect) => rect.getBoundingClientRect().toJSON());
        return [boxes("band.prefill")[0], boxes("pull")];
    }""")
    assert len({pull["left"] for pull in pulls if band["left"] < pull["left"] < band["right"]}) > 2
    page.fill("#find", "later")
    expect(page.locator(".row")).to_have_count(1)
    expect(page.locator("#detail b")).to_have_text("later")


def test_prompt_box_streams_a_reply_and_shows_a_refusal(cluster, visit):
    page = visit(cluster)
    with page.expect_request("**/v1/completions") as sent:
        ask(page, "Once upon a time")
    expect(page.locator("#reply-note")).to_contain_text("first token in")
    assert sent.value.post_data_json["prompt"] == "Once upon a time"
    name = re.match(r"Request (\w+):", page.inner_text("#reply-note"))[1]
    expect(page.locator(".row", has_text=name)).to_be_visible()
    ask(page, "Hi", max_tokens=10_000_000)
    expect(page.locator("#reply-note.bad")).to_contain_text("exceeds")


def test_model_output_and_names_stay_text(cluster, visit):
    page = visit(cluster)

    def make_the_model_say_it(route):
        form = {"max_tokens": 100, "structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=route.request.post_data_json | form)

    page.route("**/v1/completions", make_the_model_say_it)
    ask(page, "Hi")
    expect(page.locator("#reply")).to_have_text(MARKUP)
    cluster.client.generate("Hi", max_tokens=1, request_id=MARKUP)
    expect(page.locator(".row").first).to_contain_text(MARKUP)
    expect(page.locator("#model")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0


def test_page_shows_each_model_with_its_version_and_sends_to_the_chosen_one(
    launch, visit, family_model, tiny_model, tmp_path
):
    (keys := tmp_path / "keys").write_text("sk-app app\nsk-root ops admin\n")
    more = [{"model": str(family_model("qwen3")), "served_model_name": MARKUP}]
    adapter = save_adapter(tiny_model, tmp_path / "poet")
    cluster = launch.serve(
        more_models=json.dumps(more), lora_modules=f"poet={adapter}", api_keys_file=keys, wait=False
    )
    wait_for(lambda: cluster.readiness() == 200, "/ready")
    page = visit(cluster)
    for key in ("sk-app", "sk-root"):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#ask-model option")).to_have_text(["tiny", MARKUP, "poet"])
    page.select_option("#ask-model", MARKUP)
    ask(page, "Hi")
    expect(page.locator(".row .model")).to_have_text([MARKUP])
    with kvrelay.Client(cluster.target, api_key="sk-root") as client:
        for number, model in enumerate(client.status()["models"]):
            card = page.locator(".served").nth(number)
            expect(card).to_contain_text(model["system_fingerprints"][0])
            workers = page.locator(".card", has_text=model["weights"][:12])
            expect(workers).to_contain_text([model["name"]] * 2)
        expect(page.locator(".served").first.locator(".adapter b")).to_have_text("poet")
        page.select_option("#ask-model", "poet")
        client.unload_lora_adapter("poet")
    expect(page.locator(".adapter")).to_have_count(0)
    ask(page, "Hi")
    expect(page.locator("#reply-note.bad")).to_contain_text("poet")
    assert page.locator("img").count() == 0


def test_page_fits_a_phone(cluster, visit):
    cluster.client.generate(tokens(400), max_tokens=2)
    page = visit(cluster)
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator(".row").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_page_obeys_keys_and_says_when_things_are_lost(launch, visit, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-app app\nsk-root ops admin\n")
    decode, ports = launch.service("decode"), {"port": free_port(), "grpc_port": free_port()}
    flags = as_flags(**ports, peers=decode, api_keys_file=keys, served_model_name="tiny")
    router = launch.start(*COMMAND, "router", launch.model, *flags)
    guarded = launch.enter_context(closing(Cluster(router, **ports)))
    wait_for(lambda: guarded.readiness() == 200, "/ready")
    page = visit(guarded)

    def use(key, answer):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.get_by_text(answer).first).to_be_visible()

    expect(page.locator("#access")).to_contain_text("needs an API key")
    ask(page, "Hi")
    expect(page.locator("#reply-note.bad")).to_contain_text("needs an API key")
    use("sk-wrong", "not valid")
    use("sk-app", "give an admin key")
    ask(page, "Hi")
    expect(page.locator("#reply-note")).to_contain_text("first token in")
    assert "decode-" not in page.inner_text("body")
    use("sk-root", "tenant app")
    assert "sk-root" not in page.url + page.content() + router.log

    with kvrelay.Client(guarded.target, api_key="sk-root") as client:
        psutil.Process(client.status()["workers"][1]["pid"]).kill()
    expect(page.locator(".decode .card.lost")).to_be_visible()
    router.close()
    expect(page.locator("#trouble")).to_contain_text("out of date")


def running(cluster, prompt, name):
    """A reply that goes on until its block ends."""
    stream = cluster.client.stream(prompt, **ENDLESS, request_id=name)
    next(stream)
    return closing(stream)


def make_replies_endless(page):
    """Returns the list of requests that the page sends."""
    sent = []

    def lengthen(route):
        sent.append(route.request)
        route.continue_(post_data=route.request.post_data_json | ENDLESS)

    page.route("**/v1/completions", lengthen)
    return sent


def test_stop_works_with_an_empty_prompt_box(cluster, visit):
    page = visit(cluster)
    make_replies_endless(page)
    ask(page, "Hi")
    expect(page.locator(".row").first).to_contain_text("running")
    page.fill("#prompt", "")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#reply-note")).to_have_text("Stopped.")
    expect(page.locator(".row").first).to_contain_text("cancelled")


def test_double_click_sends_once_and_stops_once(cluster, visit):
    page = visit(cluster)
    sent = make_replies_endless(page)
    page.fill("#prompt", "Hi")
    page.uncheck("#as-chat")
    page.dblclick("#send")
    page.press("#max-tokens", "Enter")
    expect(page.locator(".row").first).to_contain_text("running")
    expect(page.locator("#send")).to_have_text("Stop")
    page.dblclick("#send", delay=100)
    expect(page.locator(".row").first).to_contain_text("cancelled")
    expect(page.locator("#reply-note")).to_have_text("Stopped.")
    assert len(sent) == 1


def test_chosen_request_stays_chosen_and_live_off_the_list(cluster, visit):
    cluster.client.generate(prompt := tokens(401), max_tokens=1)
    page = visit(cluster)
    detail = page.locator("#detail")
    with running(cluster, prompt, "twin") as stream:
        page.locator(".row", has_text="twin").click()
        expect(detail).to_contain_text("running · 401 prompt tokens (400 cached)")
        for _ in range(21):
            cluster.client.generate(tokens(300), max_tokens=1, request_id="twin")
        expect(page.locator(".row", has_text="401 →")).to_have_count(0)
        for order in ("slowest", "newest"):
            page.select_option("#order", order)
            before = detail.inner_text()
            wait_for(lambda old=before: next(stream) and detail.inner_text() != old, "new times")
            expect(detail).to_contain_text("running · 401 prompt tokens")
    expect(detail).to_contain_text("cancelled · 401 prompt tokens (400 cached)")
    page.get_by_role("button", name="Follow the newest").click()
    expect(detail).to_contain_text("ok · 300 prompt tokens")


def test_click_chooses_the_row_that_was_pressed_though_another_arrives(cluster, visit):
    for name in ("neighbour", "pressed"):
        cluster.client.generate("Hi", max_tokens=1, request_id=name)
    page = visit(cluster)
    page.locator(".row", has_text="pressed").hover()
    page.mouse.down()
    cluster.client.generate(tokens(400), max_tokens=1, request_id="newcomer")
    for _ in range(2):  # the second look begins once the first has been drawn
        page.wait_for_event("requestfinished", lambda request: "v1/requests" in request.url)
    page.mouse.up()
    expect(page.locator(".row").first).to_contain_text("newcomer")
    expect(page.locator("#detail b")).to_have_text("pressed")


def test_each_way_that_kv_moves_has_its_own_arrow(cluster, visit):
    def arrows_during(work, until):
        cluster.wait_until_idle()
        page, seen = visit(cluster), set()
        expect(page.locator("#flow-pushed")).to_be_attached()

        def is_drawn():
            work()
            seen.update(page.eval_on_selector_all("#flows .busy", "all => all.map(g => g.id)"))
            return f"flow-{until}" in seen

        wait_for(is_drawn, f"the arrow for {until}")
        return {name.removeprefix("flow-") for name in seen}

    def reply():
        cluster.client.generate(tokens(4), max_tokens=200, ignore_eos=True)

    assert arrows_during(reply, "published") <= {"published", "replies"}

    def next_turn():
        """Only decode has computed the reply, so prefill must get it from the store."""
        first = cluster.client.generate(prompt := tokens(4), max_tokens=400, ignore_eos=True)
        cluster.wait_until_idle()
        cluster.client.generate(prompt + first.token_ids + tokens(2000), max_tokens=1)

    assert arrows_during(next_turn, "reused") >= {"pushed", "reused"}


def test_timeline_says_where_it_cuts_a_long_reply(cluster, visit):
    cluster.client.generate(tokens(4), max_tokens=5000, ignore_eos=True, request_id="cut-long")
    cluster.client.generate(tokens(4), max_tokens=1, request_id="cut-short")
    page = visit(cluster)
    page.fill("#find", "cut-")
    expect(page.locator(".row")).to_have_count(2)
    expect(page.locator(".row .cut")).to_have_text(["", "»"])
    page.locator(".row", has_text="cut-long").click()
    expect(page.locator("#detail")).to_contain_text("cut just after the first token")


def test_search_matches_the_first_characters_of_an_id(cluster, visit):
    name = cluster.client.generate("Hi", max_tokens=1).request_id
    for _ in range(20):
        cluster.client.generate("Hi", max_tokens=1)
    page = visit(cluster)
    page.fill("#find", name[:8])
    expect(page.locator(".row > span:first-child")).to_have_text([name])
    page.fill("#find", name[1:9])
    expect(page.locator("#detail")).to_have_text("No requests to show.")


def test_phone_shows_each_requests_tokens_whole(cluster, visit):
    for _ in range(2):
        cluster.client.generate(tokens(4001, seed=1), max_tokens=2, ignore_eos=True)
    page = visit(cluster)
    page.set_viewport_size({"width": 360, "height": 800})
    expect(page.locator(".row").first.get_by_text("4,001 → 2, 100% cached")).to_be_visible()
    hidden = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.eval_on_selector_all(".row .quiet", hidden) == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
