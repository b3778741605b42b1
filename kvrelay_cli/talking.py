"""`kvrelay generate` and `kvrelay chat`."""

import json
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import kvrelay
from common.cluster.settings import Flag
from common.machine.errors import StartupError
from kvrelay_cli.connection import Connection


@dataclass(frozen=True)
class RequestFlags:
    """Each is the option of the same name."""

    max_tokens: Annotated[int | None, Flag("The most tokens in a reply.")] = None
    temperature: Annotated[float | None, Flag("0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, Flag("Keep this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, Flag("Keep the likeliest tokens up to this probability.")] = None
    seed: Annotated[int | None, Flag("The same seed gives the same reply.")] = None
    system_fingerprint: Annotated[str | None, Flag("Ask this version, or fail.")] = None


@dataclass(frozen=True)
class ReplyFlags(RequestFlags):
    model: Annotated[
        str | None, Flag("The model to ask, if several are served.", has_variable=False)
    ] = None
    adapter: Annotated[str | None, Flag("The LoRA adapter to ask.")] = None
    verbose: Annotated[bool, Flag("Show each reply's way through the cluster, on stderr.")] = False


@dataclass(frozen=True)
class Text:
    text: Annotated[str, Flag("The prompt; - reads standard input.", positional=True)] = "-"
    chat: Annotated[bool, Flag("Send it as a user's message, through the chat template.")] = False
    receipt: Annotated[
        str | None, Flag("Save the reply and its receipt in this file, for `kvrelay verify`.")
    ] = None


@dataclass(frozen=True)
class Conversation:
    system: Annotated[str | None, Flag("A system message to begin with.")] = None


def describe_trace(reply: kvrelay.Reply) -> str:
    trace, usage = reply.trace, reply.usage
    lines = [f"prompt    {usage.prompt_tokens} tokens, {usage.cached_tokens} of them cached"]
    if trace.prefill_worker:
        lines.append(
            f"prefill   {trace.prefill_worker} computed {trace.prefilled_tokens} tokens and "
            f"pushed them in {trace.prefill_ms:.0f} ms"
        )
    if trace.pulled_tokens:
        lines.append(
            f"store     {trace.store_worker} handed over {trace.pulled_tokens} tokens, "
            f"{trace.transfer_ms:.0f} ms later"
        )
    lines.append(
        f"decode    {trace.decode_worker} computed the last {trace.decode_prompt_tokens} and "
        f"sampled in {trace.first_step_ms:.0f} ms"
    )
    rate = (usage.completion_tokens - 1) / max(trace.decode_ms, 1e-3) * 1000
    lines.append(
        f"reply     {usage.completion_tokens} tokens at {rate:.0f} a second; seed {reply.seed}, "
        f"{'reproducible' if reply.reproducible else 'not reproducible'}, "
        f"{trace.fallbacks} fallbacks, {trace.resumes} resumes"
    )
    return "\n".join(lines)


def print_reply(
    client: kvrelay.Client,
    prompt: kvrelay.Prompt,
    reply_flags: ReplyFlags,
    pieces: list[str],
    corpus: Mapping[str, object] | None = None,
    *,
    return_receipt: bool = False,
) -> kvrelay.Reply:
    """Streams a reply to the terminal. Its text is also added to `pieces`, even if interrupted."""
    chunks = client.stream(
        prompt,
        max_tokens=reply_flags.max_tokens,
        temperature=reply_flags.temperature,
        top_k=reply_flags.top_k,
        top_p=reply_flags.top_p,
        seed=reply_flags.seed,
        model=reply_flags.adapter or reply_flags.model,  # an adapter knows its base
        system_fingerprint=reply_flags.system_fingerprint,
        corpus=corpus,
        return_receipt=return_receipt,
    )
    is_reasoning = False
    with closing(chunks):
        for chunk in chunks:
            pieces.append(chunk.text)
            if chunk.reasoning or is_reasoning:  # on stderr, so that a pipe gets only the answer
                is_reasoning = not (chunk.text or chunk.reply)
                print(
                    chunk.reasoning, end="" if is_reasoning else "\n\n", file=sys.stderr, flush=True
                )
            print(chunk.text, end="\n" if chunk.reply else "", flush=True)
            if chunk.reply and reply_flags.verbose:
                print(f"\n{describe_trace(chunk.reply)}", file=sys.stderr)
    assert chunk.reply
    return chunk.reply


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise kvrelay.InvalidRequestError(f"standard input is not UTF-8: {error}") from None


def generate(text: Text, reply_flags: ReplyFlags, connection: Connection) -> None:
    """Stream the continuation of a text."""
    content = _read_standard_input() if text.text == "-" else text.text
    with connection.client() as client:
        prompt = [{"role": "user", "content": content}] if text.chat else content
        reply = print_reply(client, prompt, reply_flags, [], return_receipt=bool(text.receipt))
    if text.receipt:
        try:
            Path(text.receipt).write_text(json.dumps(reply.to_dict()) + "\n", encoding="utf-8")
        except OSError as error:
            raise StartupError(f"cannot write {text.receipt}: {error.strerror}") from None


def chat(conversation: Conversation, reply_flags: ReplyFlags, connection: Connection) -> None:
    """Talk to the model. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D ends."""
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing)
    opening = [{"role": "system", "content": conversation.system}] if conversation.system else []
    messages = list(opening)
    with connection.client() as client, suppress(EOFError):
        while True:
            if not (line := input("> " if sys.stdin.isatty() else "").strip()):
                continue
            if line == "/clear":
                messages = list(opening)
                continue
            question, pieces = {"role": "user", "content": line}, list[str]()
            try:
                print_reply(client, [*messages, question], reply_flags, pieces)
            except KeyboardInterrupt:
                print()
            except kvrelay.Error as error:
                if not sys.stdin.isatty():
                    raise
                is_full = isinstance(error, kvrelay.ContextLengthError)
                print(f"kvrelay: {error}{'; /clear starts afresh' * is_full}", file=sys.stderr)
                continue
            messages += [question, {"role": "assistant", "content": "".join(pieces)}]
