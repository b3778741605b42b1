"""Many requests at once: `generate_many` and `kvrelay batch`."""

import asyncio
import codecs
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

import kvrelay
from common.machine.errors import StartupError
from kvrelay_cli.batch.entries import open_batch
from kvrelay_cli.batch.run import run_batch
from kvrelay_cli.batch.settings import Batch
from kvrelay_cli.connection import Connection
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    Process,
    bits,
    free_port,
    run,
    tokens,
    wait_for,
)

CHAT = [{"role": "user", "content": "Héllo 你好\u2028😀"}]
BODY = {"model": "tiny", "max_tokens": 6, "seed": 1}
LINES = [
    {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": BODY | {"messages": CHAT},
    },
    {"custom_id": "b", "url": "/v1/completions", "body": BODY | {"prompt": ["x", "y"], "n": 2}},
    {"id": 7, "prompt": "Once", "echo": True, "logprobs": 1, "max_tokens": 0},
    {"messages": CHAT, "temperature": 0},
    "Just text",
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def choices_in(path):
    return [result["response"]["body"]["choices"] for result in results_in(path)]


def test_generate_many_keeps_the_order_and_changes_no_reply(cluster):
    prompts = [tokens(length) for length in (900, 1, 300, 20, 2)] + ["Hi", CHAT]
    expected = [bits(cluster.client.generate(prompt, **SAMPLED)) for prompt in prompts]

    async def in_asyncio():
        async with kvrelay.AsyncClient(cluster.target) as client:
            return await client.generate_many(prompts, concurrency=3, **SAMPLED)

    assert list(map(bits, cluster.client.generate_many(iter(prompts), **SAMPLED))) == expected
    assert list(map(bits, asyncio.run(in_asyncio()))) == expected
    assert cluster.client.generate_many([]) == []
    with pytest.raises(TypeError, match="list of prompts"):
        cluster.client.generate_many("Hi")


def test_bad_prompt_ends_the_others_or_takes_its_place_among_them(cluster):
    first, error, last = cluster.client.generate_many(
        ["a", [999], "b"], return_exceptions=True, **SAMPLED
    )
    assert (len(first.token_ids), error.field, len(last.token_ids)) == (24, "prompt", 24)

    async def in_asyncio():
        async with kvrelay.AsyncClient(cluster.target) as client:
            await client.generate_many(["a", [999]], max_tokens=100_000, ignore_eos=True)

    with pytest.raises(kvrelay.InvalidRequestError, match=r"prompts\[1\]"):
        cluster.client.generate_many(["a", [999]], max_tokens=100_000, ignore_eos=True)
    with pytest.raises(kvrelay.InvalidRequestError, match=r"prompts\[1\]"):
        asyncio.run(in_asyncio())


def test_results_are_the_http_replies_in_order(cluster, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(TEXT, "utf-8")
    done = run("batch", source, "--target", cluster.target, "--max-tokens", 20, "--seed", 9)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "5 of 5 done, 0 failed" in done.stderr
    results = results_in(tmp_path / "in.results.jsonl")
    assert [result["custom_id"] for result in results] == ["a", "b", 7, "request-4", "request-5"]
    plain = [
        {"prompt": "Once", "echo": True, "logprobs": 1, "max_tokens": 0},
        LINES[3],
        {"prompt": LINES[4]},
    ]
    for result, body in zip(results, [LINES[0]["body"], LINES[1]["body"], *plain], strict=True):
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        expected = json.loads(cluster.http(route, {"max_tokens": 20, "seed": 9} | body).text)
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        assert result["response"]["body"]["choices"] == expected["choices"]


def test_bad_lines_are_reported_by_number_and_lose_no_other(cluster):
    bad = {
        2: "{not json",
        4: '{"prompt": "Hi", "top_p": 2}',
        5: '{"url": "/v1/embeddings", "body": {}}',
        6: '{"prompt": "Hi", "model": "other"}',
        7: '{"prompt": "caf\udce9"}',
        8: "[1]",
        9: '{"text": "Hi"}',
    }
    lines = [({1: '"Hi"', 3: "", 10: '"Bye"'} | bad)[number] for number in range(1, 11)]
    done = run("batch", "-", "--target", cluster.target, "--max-tokens", 2, stdin="\n".join(lines))
    results = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
    statuses = [result["response"]["status_code"] for result in results]
    assert (done.returncode, statuses) == (1, [200, 400, 400, 400, 404, 400, 400, 400, 200])
    for number, result in zip(bad, results[1:-1], strict=True):
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert result["error"]["message"] in done.stderr


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n" + TEXT.replace("\n", " \n\n\t\n")).encode(),
        TEXT.replace("\n", "\n\ufeff").encode().removesuffix(codecs.BOM_UTF8),
        TEXT.rstrip().encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
    ],
    ids=["bom", "crlf", "cr", "blank", "joined", "unended", "utf-16", "utf-16-be", "no-bom"],
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, data):
    def read(content):
        (tmp_path / "in").write_bytes(content)
        with open_batch(str(tmp_path / "in"), {}) as batch:
            return batch.count, [(e.id, e.custom_id, e.request) for e in batch.entries()]

    count, entries = read(data)
    assert (count, entries) == read(TEXT.encode())
    assert (count, entries[3][2]) == (5, LINES[3])


@pytest.mark.parametrize(
    "ending",
    [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda s: s.name,
)
def test_interrupted_run_goes_on_where_it_stopped(cluster, tmp_path, ending):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        {"prompt": f"{n}", "ignore_eos": True, "max_tokens": 250, "seed": n} for n in range(10)
    ]
    source.write_text("\n".join(map(json.dumps, lines)))
    arguments = ["batch", source, "--output-file", output, "--target", cluster.target]
    with closing(Process([*KVRELAY, *arguments, "--concurrency", 1], tmp_path / "log")) as first:
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") >= 2, "two results")
        first.popen.send_signal(ending)
        assert first.popen.wait(60) != 0
    assert "Traceback" not in first.log
    assert ("run it again" in first.log) == (ending == signal.SIGINT)
    *kept, torn = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(kept) + torn[:60])
    cluster.wait_until_idle()
    before = cluster.counters("router")["replies"]
    assert run(*arguments).returncode == 0
    assert cluster.counters("router")["replies"] - before == 10 - len(kept) > 1
    assert output.read_bytes().startswith(b"".join(kept))
    expected = [cluster.client.generate(line.pop("prompt"), **line).text for line in lines]
    assert [choices[0]["text"] for choices in choices_in(output)] == expected


def test_file_that_is_not_this_runs_results_is_left_alone(cluster, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('"Hi"')
    arguments = ["batch", source, "--target", cluster.target, "--max-tokens", 1]
    assert run(*arguments).returncode == 0
    for other, why in ((["--seed", 1], "other lines or flags"), (["-o", source], "not a result")):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        refused = run(*arguments, *other)
        assert (refused.returncode, why in refused.stderr) == (1, True)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_missing_file_or_router_is_said_plainly_and_fails_no_request(tmp_path):
    source, dead = tmp_path / "in.jsonl", f"{HOST}:{free_port()}"
    missing = run("batch", source, "--target", dead).stderr
    assert missing == f"kvrelay: cannot use {source}: No such file or directory\n"
    source.write_text('"Hi"')
    done = run("batch", source, "--target", dead)
    assert (done.returncode, f"kvrelay: {dead}" in done.stderr) == (1, True)
    assert results_in(tmp_path / "in.results.jsonl") == []


class Job:
    """`kvrelay batch` on one file, in this process."""

    def __init__(self, cluster, folder):
        self.cluster, self.source = cluster, folder / "in.jsonl"
        self.output = folder / "in.results.jsonl"

    def run(self, *lines, target=None, **flags):
        """Returns how many requests failed, and how many the cluster answered."""
        self.source.write_text("\n".join(lines))
        before = self.cluster.counters("router")["replies"]
        settings = Batch(str(self.source), **flags)
        with closing(Connection(target or self.cluster.target).routers()) as routers:
            failures = run_batch(routers, settings, {"max_tokens": 4})
        return failures, self.cluster.counters("router")["replies"] - before


@pytest.fixture
def job(cluster, tmp_path):
    return Job(cluster, tmp_path)


def test_edited_input_keeps_every_result_and_has_only_the_rest_answered(job):
    assert job.run('"a"', "{oops", '"a"', '{"prompt": "b"}', '"gone"') == (1, 4)
    first, _, second, third, gone = (result["response"] for result in results_in(job.output))
    assert job.run('"new"', '"a"', '"fixed"', '"a"', '{ "prompt" : "b" }') == (0, 2)
    results = results_in(job.output)
    assert [results[index]["response"] for index in (1, 3, 4)] == [first, second, third]
    assert [result["custom_id"] for result in results] == [f"request-{n}" for n in range(1, 6)]
    assert [each["response"] for each in results_in(job.output.with_suffix(".jsonl.old"))] == [gone]


def test_failures_are_tried_again_and_model_overrides_the_lines(job):
    lines = '{"prompt": "a", "model": "gpt-4o"}', '"b"'
    assert job.run(*lines) == (1, 1)
    assert job.run(*lines, model="tiny") == (0, 1)
    assert [result["error"] for result in results_in(job.output)] == [None, None]


def test_line_past_grpcs_size_limit_fails_and_is_not_taken_for_overload(job):
    assert job.run(json.dumps("a" * (33 << 20)), '"b"') == (1, 1)
    assert "too large" in results_in(job.output)[0]["error"]["message"]


def test_results_of_other_weights_are_not_added_to_unless_that_is_allowed(job, capsys):
    job.run('"a"')
    fingerprint = results_in(job.output)[0]["response"]["body"]["system_fingerprint"]
    job.output.write_text(earlier := job.output.read_text().replace(fingerprint, "older"))
    with pytest.raises(StartupError, match=f"now {fingerprint}, and was older"):
        job.run('"a"', '"b"')
    assert job.output.read_text() == earlier
    assert job.run('"a"', '"b"', allow_mixed_fingerprints=True) == (0, 1)
    assert "was older" in capsys.readouterr().err


def test_finished_run_is_not_taken_for_another_models(job):
    assert job.run('"a"') == (0, 1)
    assert job.run('"a"') == job.run('"a"', model="tiny") == (0, 0)
    with pytest.raises(kvrelay.NotFoundError, match="other"):
        job.run('"a"', model="other")
    fingerprint = results_in(job.output)[0]["response"]["body"]["system_fingerprint"]
    job.output.write_text(earlier := job.output.read_text().replace(fingerprint, "older"))
    with pytest.raises(StartupError, match="was older"):
        job.run('"a"', model="tiny")
    assert job.output.read_text() == earlier


def test_ids_come_back_as_they_were_written_and_may_not_repeat(job):
    ids = ["1.50", "123456789012345678901234567890", '["a", 1]', "0", '""', '"é"', '"é"']
    assert job.run(*(f'{{"id": {each}, "prompt": "a"}}' for each in ids)) == (1, 6)
    for each, line in zip(ids, job.output.read_bytes().splitlines(), strict=True):
        assert f'"custom_id":{each},'.encode() in line
    assert "is also that of line 6" in results_in(job.output)[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\n \n", "has no requests"),
        (json.dumps(LINES), "is a JSON array"),
        (json.dumps(LINES, indent=2), "is a JSON array"),
        (json.dumps(LINES[0], indent=2), "objects that span lines"),
    ],
    ids=["empty", "array", "indented-array", "indented-object"],
)
def test_file_that_is_not_json_lines_is_refused_whole(job, text, problem):
    with pytest.raises(StartupError, match=problem):
        job.run(text)
    assert not job.output.exists()


def test_run_waits_out_overload_and_outage_and_says_how_far_it_is(job, monkeypatch, capsys):
    monkeypatch.setattr("kvrelay_cli.batch.run._RETRY_SECONDS", 0)
    monkeypatch.setattr("kvrelay_cli.batch.run._REPORT_SECONDS", -1)
    monkeypatch.setattr("kvrelay.protocol.failover._RECONNECT_SECONDS", 0)
    codes = [None, grpc.StatusCode.RESOURCE_EXHAUSTED, *[grpc.StatusCode.UNAVAILABLE] * 2, None]

    def pass_on(request, context):
        """Breaks off after a token where `codes` says so."""
        code = codes.pop(0)
        for count, data in enumerate(
            channel.unary_stream("/kvrelay.v1.Inference/Generate")(request)
        ):
            if code and count == 2:
                context.abort(code, "not now")
            yield data

    handlers = {"Generate": grpc.unary_stream_rpc_method_handler(pass_on)}
    service = grpc.method_handlers_generic_handler("kvrelay.v1.Inference", handlers)
    with ThreadPoolExecutor(2) as pool, grpc.insecure_channel(job.cluster.target) as channel:
        (proxy := grpc.server(pool, [service])).add_insecure_port(
            address := f"{HOST}:{free_port()}"
        )
        proxy.start()
        try:
            line = '{"prompt": "a", "seed": 1, "logprobs": 0, "ignore_eos": true}'
            assert job.run(line, line, target=address, concurrency=1)[0] == 0
        finally:
            proxy.stop(0).wait()
    untroubled, troubled = choices_in(job.output)
    assert (troubled, codes) == (untroubled, [])
    assert capsys.readouterr().err.startswith("1 of 2 done\n2 of 2 done\n")
