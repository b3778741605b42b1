"""The command's flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from common.cluster.settings import Flag


@dataclass(frozen=True)
class Batch:
    input_file: Annotated[
        str, Flag("An OpenAI batch file or plain JSON Lines; - is standard input.", positional=True)
    ]
    output_file: Annotated[
        str | None,
        Flag("Where results go; - is standard output. Default: NAME.results.jsonl.", short="-o"),
    ] = None
    concurrency: Annotated[int, Flag("Requests in flight at once.", min=1, max=1024)] = 32
    model: Annotated[str | None, Flag("Ask this model, whichever the lines name.")] = None
    return_receipt: Annotated[bool, Flag("Give each result a receipt, for `kvrelay verify`.")] = (
        False
    )
    logprobs_mode: Annotated[
        str | None, Flag("For lines that ask for logprobs: raw_logprobs or processed_logprobs.")
    ] = None
    allow_mixed_fingerprints: Annotated[
        bool, Flag("Go on with results that other weights or arithmetic began.")
    ] = False

    @property
    def output(self) -> Path | None:
        if self.output_file == "-" or (self.output_file is None and self.input_file == "-"):
            return None
        source = Path(self.input_file)
        return Path(self.output_file or source.parent / f"{source.stem}.results.jsonl")
