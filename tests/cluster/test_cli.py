import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import kvrelay
from kvrelay_cli.flags import join_lists
from tests.cluster.disturbances import has_exited
from tests.cluster.harness import HOST, KVRELAY, as_flags, free_port, run, tokens, wait_for
from tests.cluster.mock_hub import COMMIT, mock_hub

GREEDY = {"temperature": 0, "max_tokens": 12}
LOG_LINE = re.compile(r"\d{4}-\d\d-\d\d [\d:]{8} INFO ")


def assert_one_clear_line(result, pattern):
    lines = [line for line in result.stderr.splitlines() if not LOG_LINE.match(line)]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr
    assert re.match(f"kvrelay: .*{pattern}", lines[0])


@pytest.fixture
def serve(tiny_model, tmp_path):
    """For a `serve` that should end by itself."""

    def start(model=tiny_model, env=None, **settings):
        own = {"port": free_port(), "grpc_port": free_port(), "redis_url": "none"}
        own |= {"data_dir": tmp_path / "data", "cache_dir": tmp_path / "cache"}
        return run("serve", model, *as_flags(**own | settings), env=env, timeout=60)

    return start


@pytest.fixture
def hub(tiny_model, tmp_path):
    """The environment of a user with an empty cache and no token."""
    with mock_hub(tiny_model) as url:
        yield {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub" / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "0",
            "no_proxy": HOST,
        }


def test_generate_prints_the_reply_and_its_way(real_cluster):
    text = "One, two, three, four. " * 30
    flags = as_flags(target=real_cluster.target, **GREEDY)
    result = run("generate", "--verbose", *flags, stdin=text)
    assert result.stdout == real_cluster.client.generate(text, **GREEDY).text + "\n"
    for role in ("prefill", "store", "decode"):
        assert real_cluster.worker(role)["id"] in result.stderr


def test_chat_remembers_earlier_turns_until_it_is_cleared(real_cluster):
    questions, messages, printed = ["I am Ada.", "Who am I?"], [], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = real_cluster.client.generate(messages, **GREEDY).text
        messages.append({"role": "assistant", "content": answer})
        printed += answer + "\n"
    flags = as_flags(target=real_cluster.target, **GREEDY)
    result = run("chat", *flags, stdin="\n\n".join([*questions, "/clear", questions[1]]))
    afresh = real_cluster.client.generate(messages[2:3], **GREEDY).text
    assert afresh != messages[3]["content"]
    assert (result.returncode, result.stdout) == (0, f"{printed}{afresh}\n")
    assert run("generate", "--chat", questions[0], *flags).stdout == messages[1]["content"] + "\n"


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on_from_its_cache(real_cluster):
    ours, theirs = pty.openpty()
    flags = as_flags(target=real_cluster.target, temperature=0, system="You write at length. " * 9)
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}

    def read_until(pattern):
        seen = ""
        while not (found := re.search(pattern, seen)):
            seen += os.read(ours, 4096).decode(errors="replace")
        return found

    with subprocess.Popen([*KVRELAY, "chat", "--verbose", *flags], **terminal) as chat:
        try:
            os.close(theirs)
            read_until("> ")
            os.write(ours, b"Write a very long story.\n")
            read_until(r"story\.\s+(\S+\s+){3}")
            chat.send_signal(signal.SIGINT)
            assert "tokens at" not in read_until("> ").string
            real_cluster.wait_until_idle()
            os.write(ours, b"Say only: yes\n")
            turn = read_until(r"(\d+) tokens, (\d+) of them cached(?s:.*) ms(?s:.*)> ")
            assert int(turn[1]) > int(turn[2]) >= 48
            os.write(ours, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("serve M --served-model-name a b --port 1", "serve M --port 1 --served-model-name a,b"),
        ("serve --served-model-name a M --served-model-name=b", "serve M --served-model-name a,b"),
        ("serve M --lora-modules a=x b=y --lora-modules c=z", "serve M --lora-modules a=x,b=y,c=z"),
        ("serve --served-model-name a M", "serve --served-model-name a M"),
    ],
)
def test_lists_may_be_given_as_vllm_takes_them(given, meant):
    assert join_lists(given.split()) == meant.split()


def test_status_shows_every_process(cluster):
    ids = [worker["id"] for worker in cluster.workers()]
    table = run("status", "--target", cluster.target).stdout
    processes, models = ([*map(str.split, part.splitlines())] for part in table.split("\n\n"))
    assert [line[0] for line in processes] == ["index:", "id", *ids]
    weights = cluster.worker("decode")["weights"][:12]
    fingerprint = cluster.client.generate("Hi", max_tokens=1).system_fingerprint
    assert models[1][:5] == ["tiny", weights, fingerprint, "1", "1"]
    cluster.wait_until_idle()
    assert (
        json.loads(run("status", "--json", "--target", cluster.target).stdout) == cluster.status()
    )


def test_variable_sets_a_flag_and_a_flag_overrides_it(cluster):
    env = {"KVRELAY_TARGET": cluster.target, "KVRELAY_SEED": "5"}
    assert "seed 5," in run("generate", "Hi", "--max-tokens", 1, "--verbose", env=env).stderr
    assert (
        "seed 6,"
        in run("generate", "Hi", "--seed", 6, "--max-tokens", 1, "--verbose", env=env).stderr
    )


def test_serve_reads_variables_but_not_kubernetes_service_links(launch):
    link = f"tcp://{HOST}:{free_port()}"
    env = {"KVRELAY_PORT": link, "KVRELAY_THREADS": link, "KVRELAY_PREFILL_WORKERS": "0"}
    cluster = launch.serve(env=env)
    assert [worker["role"] for worker in cluster.workers()] == ["router", "decode", "store"]


def test_service_link_is_not_taken_for_the_port():
    env = {"KVRELAY_PORT": f"tcp://{HOST}:1", "KVRELAY_GRPC_PORT": "8000"}
    # Reaching this check shows that --port has its default, and opens no port.
    assert_one_clear_line(run("serve", env=env), "are both 8000")


def test_version_is_printed():
    assert run("--version").stdout == kvrelay.__version__ + "\n"


def test_client_errors_are_one_line(cluster):
    dead = f"{HOST}:{free_port()}"
    assert_one_clear_line(run("status", "--target", dead), dead)
    assert_one_clear_line(run("generate", "Hi", "--top-p", 2, "--target", cluster.target), "top_p")


def test_input_that_is_not_text_is_one_line(cluster):
    result = run("generate", "--target", cluster.target, stdin="\udcff")
    assert_one_clear_line(result, "not UTF-8")


def test_download_shows_progress_only_when_it_downloads(hub, tiny_model):
    first = run("download", "test/open", env=hub)
    folder = Path(first.stdout.strip())
    assert folder.name == COMMIT, first.stderr
    weights = "model.safetensors"
    assert (folder / weights).read_bytes() == (tiny_model / weights).read_bytes()
    assert "100%" in first.stderr
    for env in (hub, hub | {"HF_HUB_OFFLINE": "1"}):
        again = run("download", "test/open", env=env)
        assert (again.stdout, again.stderr) == (first.stdout, "")


@pytest.mark.parametrize(
    ("model", "settings", "pattern"),
    [
        ("test/missing", {}, "test/missing is neither a folder nor a model"),
        ("not a name", {}, "neither a folder nor a model"),
        ("test/gated", {}, "test/gated is gated.*HF_TOKEN"),
        ("test/open", {"revision": "v9"}, "no revision 'v9'"),
        ("./missing", {}, "no model folder"),
    ],
)
def test_wrong_model_is_one_line(serve, hub, model, settings, pattern):
    assert_one_clear_line(serve(model, hub, **settings), pattern)


def test_hub_that_is_off_or_out_of_reach_is_one_line(serve, hub):
    assert_one_clear_line(serve("test/open", hub | {"HF_HUB_OFFLINE": "1"}), "HF_HUB_OFFLINE")
    unreachable = hub | {"HF_ENDPOINT": f"http://{HOST}:{free_port()}"}
    assert_one_clear_line(serve("test/open", unreachable), "cannot download")


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"model_type": "mamba"}, "'mamba' architecture is not supported"),
        ({"num_attention_heads": "four"}, "num_attention_heads"),
        ({"num_attention_heads": 0, "head_dim": None}, "num_attention_heads"),
        ({"rope_parameters": "fast"}, "config.json"),
    ],
    ids=str,
)
def test_unsupported_config_is_one_line(serve, tiny_model, tmp_path, change, pattern):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_one_clear_line(serve(config.parent), pattern)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_damaged_file_is_one_line(serve, tiny_model, tmp_path, name):
    damaged = shutil.copytree(tiny_model, tmp_path / "model") / name
    damaged.write_bytes(damaged.read_bytes()[:1000])
    assert_one_clear_line(serve(damaged.parent), name.partition(".")[0])


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"kv_cache_memory": "900TiB"}, "--kv-cache-memory asks for 900 TiB, but only"),
        ({"store_memory": "lots"}, "--store-memory: 'lots' is not a size"),
        ({"kv_cache_memory": "1KiB"}, "less than one block"),
        ({"max_model_len": 10**6}, "exceeds this model's context"),
        ({"store_nodes": 0}, "prefill workers need a store"),
        ({"redis_url": "localhost"}, "--redis-url should be"),
    ],
    ids=str,
)
def test_impossible_setting_is_one_line(serve, settings, pattern):
    assert_one_clear_line(serve(**settings), pattern)


@pytest.mark.parametrize("flag", ["port", "grpc_port"])
def test_used_port_is_one_line(serve, flag):
    with socket.create_server((HOST, port := free_port())):
        assert_one_clear_line(serve(**{flag: port}), f"port {port} is already in use")


def test_second_service_does_not_share_a_grpc_port(cluster):
    port = cluster.worker("store")["address"].rpartition(":")[2]
    assert_one_clear_line(run("store", "--grpc-port", port, timeout=30), "already in use")


def test_listening_beyond_loopback_needs_insecure(serve):
    # The port is taken, so nothing would be exposed even if the check were broken.
    with socket.create_server((HOST, port := free_port())):
        assert_one_clear_line(serve(host="0.0.0.0", grpc_port=port), "--insecure")
        alone = run("store", "--host", "0.0.0.0", "--grpc-port", port, timeout=30)
        assert_one_clear_line(alone, "--insecure")


@pytest.mark.parametrize(
    "ending",
    [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda s: s.name,
)
def test_serve_owns_its_data_dir_and_leaves_no_process_behind(launch, serve, tmp_path, ending):
    cluster = launch.serve(data_dir=tmp_path / "shared", redis_url=None)
    assert_one_clear_line(serve(data_dir=tmp_path / "shared"), "its own --data-dir")
    popen = cluster.process.popen
    children = psutil.Process(popen.pid).children(recursive=True)
    assert {worker["pid"] for worker in cluster.workers()} <= {child.pid for child in children}
    popen.send_signal(ending)
    assert popen.wait(60) == (0 if ending == signal.SIGTERM else -ending)
    wait_for(lambda: all(has_exited(child.pid) for child in children), "its children to end")
    assert all(LOG_LINE.match(line) for line in cluster.process.log.splitlines()), (
        cluster.process.log
    )


def serve_with_prefill_stuck_at_its_start(launch):
    cluster = launch.serve(drain_timeout=120, wait=False)
    wait_for(lambda: "starting" in cluster.process.log, "its children", 180)
    children = psutil.Process(cluster.process.popen.pid).children
    (prefill,) = wait_for(lambda: [c for c in children() if "prefill" in c.cmdline()], "prefill")
    prefill.suspend()
    wait_for(lambda: cluster.readiness() and cluster.workers("decode", "ready"), "decode", 180)
    assert cluster.readiness() == 503
    return cluster


@pytest.mark.parametrize(
    "is_ready", [pytest.param(True, marks=pytest.mark.slow), False], ids=["ready", "starting"]
)
def test_sigterm_lets_a_reply_finish(launch, is_ready):
    if is_ready:
        cluster = launch.serve(drain_timeout=120)
    else:
        cluster = serve_with_prefill_stuck_at_its_start(launch)
    with closing(cluster.client.stream(tokens(100), max_tokens=2000, ignore_eos=True)) as stream:
        next(stream)
        cluster.process.popen.terminate()
        *_, last = stream
    assert (len(last.reply.token_ids), last.reply.trace.resumes) == (2000, 0)
    assert cluster.process.popen.wait(60) == 0
