"""`kvrelay corpus`."""

import json
import re
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
_EXCERPT_CHARACTERS = 200
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PENDING = {"vectors": "embedding and hybrid", "keys": "keys and fusion", "kv": "--mode reuse"}


@dataclass(frozen=True)
class AddSettings:
    name: Annotated[str, _NAME]
    paths: Annotated[
        list[str], Flag('Text files, folders, or JSON Lines of "id" and "text".', positional=True)
    ]
    encoding: Annotated[str | None, Flag("Such as cp1251. Default: UTF-8, or a guess.")] = None
    include: Annotated[
        list[str] | None, Flag("Read only files that match, such as '*.md'. It may be repeated.")
    ] = None
    exclude: Annotated[
        list[str] | None, Flag("Leave out files and folders that match. It may be repeated.")
    ] = None
    prepare: Annotated[bool, Flag("Compute keys and KV now, rather than on first use.")] = False
    text_only: Annotated[bool, Flag("Embed nothing, even with an embedding model.")] = False


@dataclass(frozen=True)
class PrepareSettings:
    name: Annotated[str, _NAME]
    only: Annotated[
        list[str] | None, Flag("vectors, keys or kv. It may be repeated. Default: all three.")
    ] = None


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
class SelectionSettings:
    top: Annotated[int | None, Flag("The most passages to draw on. Default: 16.")] = None
    selector: Annotated[
        Literal["bm25", "embedding", "hybrid", "keys", "fusion"] | None,
        Flag("How passages are chosen. Default: hybrid if they were embedded, or else bm25."),
    ] = None
    rerank: Annotated[
        Literal["auto", "on", "off"],
        Flag(
            "Whether a rerank model orders them. auto: for embedding and hybrid, if one is served."
        ),
    ] = "auto"

    @property
    def reranks(self) -> bool | None:
        return None if self.rerank == "auto" else self.rerank == "on"


@dataclass(frozen=True)
class SearchSettings:
    name: Annotated[str, _NAME]
    query: Annotated[str, Flag("What to find passages for.", positional=True)]
    json: Annotated[bool, Flag("Write each passage as a line of JSON.")] = False


@dataclass(frozen=True)
class AskSettings:
    name: Annotated[str, _NAME]
    question: Annotated[str, Flag("It is sent as a user's message.", positional=True)]
    mode: Annotated[
        Literal["recompute", "reuse"] | None,
        Flag("reuse is sooner, and approximate. Default: recompute."),
    ] = None
    recompute_ratio: Annotated[
        float | None,
        Flag("In reuse mode, the share of the passages to compute anew.", min=0, max=1),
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


@contextmanager
def _progress(doing: str) -> Iterator[Callable[[float], None]]:
    """Shows a bar on a terminal, and elsewhere a line now and then."""
    reported = time.monotonic()
    with Progress(console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(doing, total=1)

        def show(done: float) -> None:
            nonlocal reported
            bar.update(task, completed=done)
            if bar.disable and time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                print(f"{done:.0%} done", file=sys.stderr)

        yield show


def add(settings: AddSettings, connection: Connection) -> None:
    """Add documents, replacing those with the same ids. A file's id is its path."""
    _require_utf8(settings.name)
    with connection.client() as client, _progress("adding") as show_progress:

        def show(done: float, results: list[kvrelay.AddResult]) -> None:
            for result in results:
                _report(result)
            show_progress(done)

        results = client.corpus.add(
            settings.name,
            settings.paths,
            encoding=settings.encoding,
            include=settings.include or (),
            exclude=settings.exclude or (),
            prepare=settings.prepare,
            text_only=settings.text_only,
            on_progress=show,
        )
    outcomes = Counter(result.outcome for result in results)
    if not outcomes.keys() - {"skipped"}:
        left = " that --include and --exclude leave" * bool(settings.include or settings.exclude)
        paths = ", ".join(settings.paths)
        raise kvrelay.InvalidRequestError(f"there is no document in {paths}{left}")
    if outcomes["replaced"]:
        print(_SAME_IDS, file=sys.stderr)
    _print_outcomes(settings.name, outcomes)


def _print_outcomes(name: str, outcomes: Counter[str]) -> None:
    counts = (f"{count:,} {kind}" for kind, count in sorted(outcomes.items()))
    print(f"{name}: {', '.join(counts)}")
    if outcomes["failed"]:
        raise typer.Exit(1)


def prepare(settings: PrepareSettings, connection: Connection) -> None:
    """Compute now what would be computed on first use: vectors, pooled keys and KV."""
    _require_utf8(settings.name, *settings.only or ())
    with connection.client() as client, _progress("preparing") as show:
        client.corpus.prepare(settings.name, only=settings.only or (), on_progress=show)
    status(CorpusName(settings.name), connection)


def status(named: CorpusName, connection: Connection) -> None:
    """Show a corpus's default selector, and what is still to be computed on first use."""
    _require_utf8(named.name)
    with connection.client() as client:
        found = client.corpus.status(named.name)
    print(f"{named.name}: {found.passages:,} passages; the default selector is {found.selector}")
    for kind, use in _PENDING.items():
        pending = getattr(found, f"pending_{kind}")
        state = (
            f"{pending:,} pending" if pending else "not available" if pending is None else "ready"
        )
        print(f"{kind} (for {use}): {state}")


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


def _print_line(line: str) -> None:
    """A document may have control characters, and others that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding
    print(_CONTROL.sub("\ufffd", line).encode(encoding, "backslashreplace").decode(encoding))


def _print_table(head: Sequence[str], rows: Iterable[tuple[str, int, int, str | None]]) -> None:
    lines = [(*head, ""), *((name, f"{a:,}", f"{b:,}", note or "") for name, a, b, note in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(3)]
    for name, first, second, note in lines:
        _print_line(
            f"{name:<{widths[0]}}  {first:>{widths[1]}}  {second:>{widths[2]}}  {note}".rstrip()
        )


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


def _print_json(record: kvrelay.Document | kvrelay.Source) -> None:
    sys.stdout.buffer.write(f"{json.dumps(vars(record), ensure_ascii=False)}\n".encode())


def export(named: CorpusName, connection: Connection) -> None:
    """Write the documents to standard output, as JSON Lines that `add` reads."""
    _require_utf8(named.name)
    with connection.client() as client:
        for document in client.corpus.export(named.name):
            _print_json(document)


def _print_source(source: kvrelay.Source, text: str) -> None:
    _print_line(f"{source.score:8.3g}  {source.id} [{source.start}:{source.end}]")
    _print_line(textwrap.indent(text.replace("\r\n", "\n"), " " * 10))


def search(settings: SearchSettings, selection: SelectionSettings, connection: Connection) -> None:
    """Show the passages that a question would be given, the best first."""
    _require_utf8(settings.name, settings.query)
    with connection.client() as client:
        sources = client.corpus.search(
            settings.name,
            settings.query,
            top=selection.top,
            selector=selection.selector,
            rerank=selection.reranks,
        )
    for source in sources:
        if settings.json:
            _print_json(source)
        else:
            _print_source(source, source.text.strip())
    if not sources:
        print("Nothing in the corpus matches the query.", file=sys.stderr)


def ask(
    question: AskSettings,
    selection: SelectionSettings,
    reply_flags: ReplyFlags,
    connection: Connection,
) -> None:
    """Stream the answer to a question, and then list its sources."""
    corpus = {
        "name": question.name,
        "top": selection.top,
        "mode": question.mode,
        "recompute_ratio": question.recompute_ratio,
        "selector": selection.selector,
        "rerank": selection.reranks,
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
        text = " ".join(source.text.split())
        _print_source(
            source, text[:_EXCERPT_CHARACTERS] + "..." * (len(text) > _EXCERPT_CHARACTERS)
        )


corpus = typer.Typer(help="Keep documents, and ask questions of them.", no_args_is_help=True)
corpus.command()(from_settings(add))
corpus.command("list")(from_settings(show_list))
corpus.command()(from_settings(remove))
corpus.command()(from_settings(merge))
corpus.command()(from_settings(export))
corpus.command()(from_settings(ask))
corpus.command()(from_settings(search))
corpus.command()(from_settings(prepare))
corpus.command()(from_settings(status))
