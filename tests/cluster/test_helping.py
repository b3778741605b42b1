"""Workers do each other's work, and requests share a cold prefix, with no change to any reply."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.cluster.disturbances import EQUAL_SPEEDS, breakable, sabotage, undisturbed_bits
from tests.cluster.harness import (
    ENDLESS,
    SAMPLED,
    TINY_BLOCK_BYTES,
    as_flags,
    at_once,
    bits,
    new_salt,
    run,
    tokens,
    wait_for,
)


def helped(cluster, kind):
    return cluster.counters("router")[f"helped.{kind}"]


def burst(cluster, prompts, salt):
    return at_once(
        lambda prompt: cluster.client.generate(prompt, cache_salt=salt, **SAMPLED), prompts
    )


@pytest.mark.parametrize("roles", ["adaptive", "fixed"])
def test_decode_computes_prompts_of_a_burst_unless_roles_are_fixed(launch, cluster, roles):
    env = EQUAL_SPEEDS | breakable("steps are held")
    hurried = launch.serve(roles=roles, ttft_target_ms=1, itl_target_ms=2, env=env)
    prompts, prefill = [tokens(2000) for _ in range(12)], hurried.worker("prefill")

    def placed():
        elsewhere = helped(hurried, "prompt") + helped(hurried, "takeover")
        return hurried.worker("prefill")["active_requests"] + elsewhere

    # Prefill ends no prompt until all have come, however slowly they are sent.
    sabotage(hurried, prefill)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(burst, hurried, prompts, new_salt())
        wait_for(lambda: placed() >= len(prompts), "every prompt to have a worker")
        sabotage(hurried, prefill)
    replies = pending.result()
    assert list(map(bits, replies)) == [undisturbed_bits(cluster, own, SAMPLED) for own in prompts]
    on_decode = sum(reply.trace.decode_prompt_tokens > 16 for reply in replies)
    assert (on_decode > 0, helped(hurried, "prompt") > 0) == (roles == "adaptive",) * 2
    assert hurried.worker("decode")["pace"]["itl_target_ms"] == 2
    hurried.assert_untroubled()


def test_decode_takes_over_fills_that_wait_for_a_slow_prefill_worker(launch, cluster):
    fault = breakable("layers are slow")
    slow = launch.serve(ttft_target_ms=3000, max_num_batched_tokens=4096, env=fault)
    sabotage(slow, slow.worker("prefill"))
    prompts = [tokens(300) for _ in range(8)]
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(burst, slow, prompts, new_salt())
        # A decode worker looks for more to do whenever it has finished a prompt.
        while not (replies.done() or helped(slow, "takeover")):
            slow.client.generate(tokens(5), max_tokens=1)
    assert helped(slow, "takeover")
    expected = [undisturbed_bits(cluster, prompt, SAMPLED) for prompt in prompts]
    assert list(map(bits, replies.result())) == expected
    slow.assert_untroubled()


def test_idle_prefill_worker_takes_a_stream_and_gives_it_back_for_a_fill(launch, cluster):
    narrow, prompt = launch.serve(max_num_seqs=3), tokens(100)
    with ExitStack() as others, ExitStack() as own:
        for _ in range(3):
            next(others.enter_context(closing(narrow.client.stream(tokens(8), **ENDLESS))))
        reply = narrow.client.generate(prompt, **SAMPLED)
        assert reply.trace.decode_worker == narrow.worker("prefill")["id"]
        assert bits(reply) == undisturbed_bits(cluster, prompt, SAMPLED)

        guest = own.enter_context(closing(narrow.client.stream(prompt, **SAMPLED | ENDLESS)))
        seen = next(guest).token_ids
        assert helped(narrow, "stream") == 2
        others.close()
        before = narrow.counters("router")["generated_tokens"] - len(seen)
        with ThreadPoolExecutor(1) as pool:
            while not helped(narrow, "return"):
                filled = pool.submit(narrow.client.generate, tokens(3000), max_tokens=1)
                while not filled.done():
                    seen += next(guest).token_ids
        moved_by = narrow.counters("router")["generated_tokens"] - before
        while len(seen) < moved_by + 50:
            seen += next(guest).token_ids
        wait_for(lambda: not narrow.worker("prefill")["active_requests"], "prefill to be free")
    assert seen == cluster.client.generate(prompt, **SAMPLED | {"max_tokens": len(seen)}).token_ids
    narrow.assert_untroubled()


def test_cold_prefix_that_arrives_in_a_burst_is_computed_and_pushed_once(launch, cluster):
    wide = launch.serve(prefill_workers=2, decode_workers=2, roles="fixed")
    prefix = tokens(4096)
    prompts = [prefix + tokens(8) for _ in range(8)]
    replies = burst(wide, prompts, new_salt())
    assert list(map(bits, replies)) == [undisturbed_bits(cluster, own, SAMPLED) for own in prompts]
    wide.assert_untroubled()
    assert wide.counters("prefill")["computed_tokens"] == 4096
    assert wide.counters("decode")["computed_tokens"] == 8 * (8 + 23)
    # Each reply adds a block of its own.
    assert 256 <= wide.counters("store")["pushed_bytes"] / TINY_BLOCK_BYTES <= 256 + 8

    # Control: prompts of different tenants share nothing.
    at_once(lambda salt: burst(wide, prompts[:1], salt), [new_salt(), new_salt()])
    assert wide.counters("prefill")["computed_tokens"] == 3 * 4096


def test_simulator_reads_a_running_clusters_speed(cluster, tmp_path):
    rows = (f"2024-01-01 00:00:{second:02},200,4" for second in range(20))
    (tmp_path / "t.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    flags = as_flags(trace="t.csv", target=cluster.target, workers=2, num_prompts=50)
    done = run("simulate", *flags, cwd=tmp_path)
    assert "Best: " in done.stdout, done.stderr
    assert (tmp_path / "simulation.png").read_bytes().startswith(b"\x89PNG")
