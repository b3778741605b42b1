"""The recipes of docs/clients.md run as they are written, also when a decode worker is killed."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster.harness import HOST, wait_for

PAGE = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()


def blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)


def changed(recipe, *replacements):
    whole, streamed = RECIPES[recipe]
    for old, new in replacements:
        assert old in whole
        whole = whole.replace(old, new)
    return whole, streamed


_intro, *_sections = PAGE.split("\n## ")
(START,) = blocks(_intro)
RECIPES = {section.partition("\n")[0]: blocks(section) for section in _sections}
# The page gives these in words.
RECIPES |= {
    "pydantic-ai: chat": changed("pydantic-ai", ("OpenAIResponsesModel", "OpenAIChatModel")),
    "pydantic-ai: Messages": changed(
        "pydantic-ai",
        *(("OpenAIResponses", "Anthropic"), ("OpenAI", "Anthropic")),
        *((".openai", ".anthropic"), ("/v1", "")),
        # For this provider the package drops any temperature. A min_p of 1 is greedy too.
        ('{"temperature": 0}', '{"extra_body": {"min_p": 1, "seed": 1}}'),
    ),
    "langchain-openai: Responses": changed(
        "langchain-openai", ("temperature=0", "temperature=0, use_responses_api=True")
    ),
}


def records(cluster):
    return json.loads(cluster.http("/kvrelay/v1/requests").text)["requests"]


def kill_in_mid_reply(cluster, pid):
    """Returns the id of the request that had had a token and had not ended."""

    def under_way():
        running = (each for each in records(cluster) if each["outcome"] == "running")
        return next((each["request_id"] for each in running if each["completion_tokens"]), None)

    request_id = wait_for(under_way, "a first token")
    os.kill(pid, signal.SIGKILL)
    return request_id


def test_page_has_a_recipe_for_each_package():
    packages = {"openai", "openai-agents", "pydantic-ai", "anthropic", "langchain-openai"}
    assert {name.partition(":")[0] for name in RECIPES} == packages


@pytest.mark.parametrize("name", RECIPES)
def test_tool_loop_runs_streamed_and_not_and_survives_a_killed_worker(granite, capsys, name):
    def run(code):
        before = {each["request_id"] for each in records(granite)}
        exec(code.replace("localhost:8000", f"{HOST}:{granite.port}"), names)
        # A client that had to try again would have made more requests than these two.
        made = {each["request_id"]: each for each in records(granite)}
        made = {key: each for key, each in made.items() if key not in before}
        assert [each["outcome"] for each in made.values()] == ["ok", "ok"]
        return capsys.readouterr().out.strip(), made

    exec(START, names := {"__name__": __name__})
    answers = []
    for code in RECIPES[name]:
        answer, made = run(code)
        assert "17" in answer and "fog" in answer  # which only the tool knows
        assert not any(each["resumes"] or each["fallbacks"] for each in made.values())
        with ThreadPoolExecutor(1) as pool:
            killing = pool.submit(kill_in_mid_reply, granite, granite.worker("decode")["pid"])
            disturbed, made = run(code)
        assert made[killing.result()]["resumes"] == 1
        answers += [answer, disturbed]
        granite.wait_until_ready(processes=4)
    assert answers == answers[:1] * 4
