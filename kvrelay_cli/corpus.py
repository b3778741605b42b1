"""`kvrelay corpus`."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import Progress

import kvrelay
from common.cluster.settings import Flag
from kvrelay_cli.connection import Connection
from kvrelay_cli.flags import from_settings
from kvrelay_cli.talking import ReplyFlags, print_reply

_REPORT_SECONDS = 10
_SAME_IDS = (
    "A file's id is its path from the current folder. To keep files of one name from two folders, "
    "add both from a folder above them."
)
_NAME = Flag("The corpus.", positional=True)


@dataclass(frozen=True)
class AddSettings:
    name: Annotated[str, _NAME]
    paths: Annotated[
        list[str], Flag('Text files, folders, or JSON Lines of "id" and "text".', positional=True)
    ]
    encoding: Annotated[str | None, Flag("Such as cp1251. Default: UTF-8, or a guess.")] = None


@dataclass(frozen=True)
class ListSettings:
    name: Annotated[str | None, Flag("List this corpus's documents.", positional=True)] = None


@dataclass(frozen=True)
class CorpusName:
    name: Annotated[str, _NAME]


@dataclass(frozen=True)
class RemoveSettings:
    name: Annotated[str, _NAME]
    ids: Annotated[
        list[str] | None, Flag("Documents. With none, the whole corpus goes.", positional=True)
    ] = None
    force: Annotated[bool, Flag("Forget the corpus if its store is gone, to free its name.")] = (
        False
    )


@dataclass(frozen=True)
class AskSettings:
    name: Annotated[str, _NAME]
    question: Annotated[str, Flag("It is sent as a user's message.", positional=True)]
    top: Annotated[int | None, Flag("The most passages to draw on. Default: 16.")] = None
    mode: Annotated[
        Literal["recompute", "reuse"] | None,
        Flag("reuse is sooner, and approximate. Default: recompute."),
    ] = None
    selector: Annotated[
        Literal["bm25", "keys", "fusion"] | None, Flag("How passages are chosen. Default: bm25.")
    ] = None
    document: Annotated[
        list[str] | None, Flag("Draw on this document, in place of choosing. It may be repeated.")
    ] = None


def _require_utf8(*words: str | None) -> None:
    if any(word and word.encode(errors="ignore").decode() != word for word in words):
        raise kvrelay.InvalidRequestError("an argument is not valid UTF-8")


def _report(result: kvrelay.AddResult) -> None:
    if result.outcome == "replaced":
        print(f"{result.id}: replaced the earlier document with this id", file=sys.stderr)
    if result.detail:
        print(f"{result.id}: {result.outcome}: {result.detail}", file=sys.stderr)


def add(settings: AddSettings, connection: Connection) -> None:
    """Add documents, replacing those with the same ids. A file's id is its path."""
    _require_utf8(settings.name)
    console, reported = Console(stderr=True), time.monotonic()
    with (
        connection.client() as client,
        Progress(console=console, disable=not sys.stderr.isatty()) as bar,
    ):
        task = bar.add_task("encoding", total=1)

        def show(done: float, results: list[kvrelay.AddResult]) -> None:
            nonlocal reported
            bar.update(task, completed=done)
            for result in results:
                _report(result)
            if bar.disable and time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                print(f"{done:.0%} done", file=sys.stderr)

        results = client.corpus.add(
            settings.name, settings.paths, encoding=settings.encoding, on_progress=show
        )
    outcomes = Counter(result.outcome for result in results)
    if not outcomes.keys() - {"skipped"}:
        raise kvrelay.InvalidRequestError(f"there is no document in {', '.join(settings.paths)}")
    if outcomes["replaced"]:
        print(_SAME_IDS, file=sys.stderr)
    _print_outcomes(settings.name, outcomes)


def _print_outcomes(name: str, outcomes: Counter[str]) -> None:
    counts = (f"{count:,} {kind}" for kind, count in sorted(outcomes.items()))
    print(f"{name}: {', '.join(counts)}")
    if outcomes["failed"]:
        raise typer.Exit(1)


def merge(named: CorpusName, connection: Connection) -> None:
    """Join the copies of a corpus that two stores have. The newer copy's documents win."""
    _require_utf8(named.name)
    with connection.client() as client:
        results = client.corpus.merge(named.name)
    for result in results:
        _report(result)
    if results:
        _print_outcomes(named.name, Counter(result.outcome for result in results))
    else:
        print(f"{named.name}: there is one copy")


def _print_table(head: Sequence[str], rows: Iterable[tuple[str, int, int, str | None]]) -> None:
    lines = [(*head, ""), *((name, f"{a:,}", f"{b:,}", note or "") for name, a, b, note in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(3)]
    for name, first, second, note in lines:
        print(f"{name:<{widths[0]}}  {first:>{widths[1]}}  {second:>{widths[2]}}  {note}".rstrip())


def show_list(settings: ListSettings, connection: Connection) -> None:
    """List the corpora, or one's documents."""
    _require_utf8(settings.name)
    with connection.client() as client:
        if settings.name is None:
            rows = [(c.name, c.documents, c.tokens, c.problem) for c in client.corpus.list()]
            _print_table(("NAME", "DOCUMENTS", "TOKENS"), rows)
        else:
            rows = [
                (d.id, d.passages, d.tokens, None) for d in client.corpus.documents(settings.name)
            ]
            _print_table(("ID", "PASSAGES", "TOKENS"), rows)


def remove(settings: RemoveSettings, connection: Connection) -> None:
    """Remove documents, or a whole corpus."""
    _require_utf8(settings.name, *settings.ids or ())
    with connection.client() as client:
        client.corpus.remove(settings.name, settings.ids or None, force=settings.force)
    print(f"{settings.name}: {f'{len(set(settings.ids)):,} ' if settings.ids else ''}removed")


def export(named: CorpusName, connection: Connection) -> None:
    """Write the documents to standard output, as JSON Lines that `add` reads."""
    _require_utf8(named.name)
    with connection.client() as client:
        for document in client.corpus.export(named.name):
            sys.stdout.buffer.write(f"{json.dumps(vars(document), ensure_ascii=False)}\n".encode())


def ask(question: AskSettings, reply_flags: ReplyFlags, connection: Connection) -> None:
    """Stream the answer to a question, and then list its sources."""
    corpus = {
        "name": question.name,
        "top": question.top,
        "mode": question.mode,
        "selector": question.selector,
        "documents": question.document or None,
    }
    with connection.client() as client:
        messages = [{"role": "user", "content": question.question}]
        reply = print_reply(client, messages, reply_flags, [], corpus=corpus)
    if not reply.sources:
        print("\nNo sources: nothing in the corpus matches the question.")
        return
    print(f"\nSources{' (their KV was reused, which is approximate)' * reply.approximate}:")
    for source in reply.sources:
        print(f"{source.score:8.3g}  {source.id}")


corpus = typer.Typer(help="Keep documents, and ask questions of them.", no_args_is_help=True)
corpus.command()(from_settings(add))
corpus.command("list")(from_settings(show_list))
corpus.command()(from_settings(remove))
corpus.command()(from_settings(merge))
corpus.command()(from_settings(export))
corpus.command()(from_settings(ask))
