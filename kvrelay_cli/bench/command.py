"""The flags of `kvrelay bench`. Every kvrelay process imports this, so heavy imports wait."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from common.machine.errors import StartupError
from kvrelay_cli.bench import checks
from kvrelay_cli.bench.settings import RESERVED_IDS, Load, Settings, Targets

MAX_TOKENS = 10_000_000


def _flag(panel: str, name: str, text: str, *, negatable: bool = False) -> Any:
    return typer.Option(
        f"--{name}/--no-{name}" if negatable else f"--{name}",
        envvar=f"KVRELAY_{name.upper().replace('-', '_')}",
        help=text,
        rich_help_panel=panel,
    )


def bench(
    base_url: Annotated[
        str, _flag("Server", "base-url", "Any OpenAI-compatible server.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, _flag("Server", "model", "Default: the first of /v1/models.")
    ] = None,
    api_key: Annotated[str | None, _flag("Server", "api-key", "Sent as a bearer token.")] = None,
    vocab_size: Annotated[
        int, _flag("Server", "vocab-size", "At most the model's; prompts use ids below it.")
    ] = 32000,
    trace: Annotated[
        Path | None, _flag("Load", "trace", "Replay this Mooncake or Azure trace.")
    ] = None,
    num_prompts: Annotated[
        int, _flag("Load", "num-prompts", "Requests in each run.")
    ] = Load.num_prompts,
    random_input_len: Annotated[
        int, _flag("Load", "random-input-len", "Synthetic: prompt tokens after the prefix.")
    ] = Load.random_input_len,
    random_output_len: Annotated[
        int, _flag("Load", "random-output-len", "Synthetic: reply tokens.")
    ] = Load.random_output_len,
    random_prefix_len: Annotated[
        int, _flag("Load", "random-prefix-len", "Synthetic: tokens that begin every prompt.")
    ] = Load.random_prefix_len,
    length_scale: Annotated[
        float, _flag("Load", "length-scale", "Multiplies all lengths, keeping prefix sharing.")
    ] = Load.length_scale,
    max_model_len: Annotated[
        int | None,
        _flag("Load", "max-model-len", "Clip prompt plus reply to this. Default: the server's."),
    ] = None,
    seed: Annotated[
        int, _flag("Load", "seed", "Fixes synthetic arrivals. Tokens are always fresh.")
    ] = Load.seed,
    request_rate: Annotated[
        str | None,
        _flag("Runs", "request-rate", "Requests a second, as 2 or 1,2,4. Default: 1 or a trace's."),
    ] = None,
    rate_scale: Annotated[
        str | None, _flag("Runs", "rate-scale", "Multiples of the trace's own rate, as 0.1,0.2.")
    ] = None,
    search_runs: Annotated[
        int, _flag("Runs", "search-runs", "Then search for goodput in at most this many runs.")
    ] = 0,
    ttft_target_ms: Annotated[
        float, _flag("Runs", "ttft-target-ms", "Target for the time to first token.")
    ] = 2000,
    itl_target_ms: Annotated[
        float, _flag("Runs", "itl-target-ms", "Target for each request's p99 gap between tokens.")
    ] = 200,
    request_timeout: Annotated[
        float, _flag("Runs", "request-timeout", "Seconds until a request is given up.")
    ] = 300,
    early_stop: Annotated[
        bool, _flag("Runs", "early-stop", "End a run that can no longer pass.", negatable=True)
    ] = True,
    label: Annotated[
        str | None, _flag("Output", "label", "This result's name in plots. Default: the model.")
    ] = None,
    result_filename: Annotated[
        Path | None, _flag("Output", "result-filename", "Default: bench-DATE-TIME.json.")
    ] = None,
    plot: Annotated[
        Path | None, _flag("Output", "plot", "A .png or .svg file. Default: beside the result.")
    ] = None,
    compare: Annotated[
        list[Path] | None, _flag("Output", "compare", "Add an earlier result; may be repeated.")
    ] = None,
    plot_only: Annotated[
        bool, _flag("Output", "plot-only", "Send no load; plot the --compare results.")
    ] = False,
) -> None:
    """Measure a server's latency, throughput and goodput under open-loop load."""
    import uvloop

    from kvrelay_cli.bench import report, results
    from kvrelay_cli.bench.sweep import sweep

    compare = compare or []
    inputs = [*compare, trace] if trace else compare
    result_path = result_filename or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    if not plot_only:
        checks.output("--result-filename", result_path, inputs)
    elif not compare:
        raise StartupError("--plot-only has nothing to plot; add --compare RESULT.json")
    plot = plot or result_path.parent / f"{result_path.stem}.png"
    checks.plot(plot, [*inputs, result_path])
    shown = [results.load(path) for path in compare]

    if not plot_only:
        if max_model_len is not None:
            checks.within("--max-model-len", max_model_len, 2, MAX_TOKENS)
        load = Load(
            trace=str(trace) if trace else None,
            num_prompts=checks.within("--num-prompts", num_prompts, 2, 1_000_000),
            random_input_len=checks.within("--random-input-len", random_input_len, 1, MAX_TOKENS),
            random_output_len=checks.within(
                "--random-output-len", random_output_len, 1, MAX_TOKENS
            ),
            random_prefix_len=checks.within(
                "--random-prefix-len", random_prefix_len, 0, MAX_TOKENS
            ),
            length_scale=checks.positive("--length-scale", length_scale),
            max_model_len=max_model_len,
            seed=checks.within("--seed", seed, 0, 2**63 - 1),
        )
        lengths = (random_input_len, random_output_len, random_prefix_len)
        if trace and lengths != (Load.random_input_len, Load.random_output_len, 0):
            raise StartupError("a trace has its own lengths; use --length-scale, not --random-*")
        rates, scales = _rates(load, request_rate, rate_scale)
        settings = Settings(
            base_url=checks.base_url(base_url),
            model=model,
            load=load,
            targets=Targets(
                checks.positive("--ttft-target-ms", ttft_target_ms),
                checks.positive("--itl-target-ms", itl_target_ms),
            ),
            request_rate=rates,
            rate_scale=scales,
            search_runs=checks.within("--search-runs", search_runs, 0, 20),
            early_stop=early_stop,
            request_timeout=checks.positive("--request-timeout", request_timeout),
            vocab_size=checks.within("--vocab-size", vocab_size, 3 * RESERVED_IDS, 2**31),
        )
        shown.append(uvloop.run(sweep(settings, checks.api_key(api_key), label, result_path)))

    print(report.describe_goodput(shown), flush=True)
    # Imported last: its objects would lengthen the collector's pauses while streams are timed.
    from kvrelay_cli.bench.plot import draw

    draw(shown, plot)
    print(f"Wrote {plot}" if plot_only else f"Wrote {result_path} and {plot}")


def _rates(
    load: Load, request_rate: str | None, rate_scale: str | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Absolute rates and scales; exactly one of them is non-empty."""
    rates = checks.rates("--request-rate", request_rate)
    scales = checks.rates("--rate-scale", rate_scale)
    if rates and scales:
        raise StartupError("--request-rate and --rate-scale both set the rate; give only one")
    if load.trace is None:
        if scales:
            raise StartupError("--rate-scale needs --trace; for synthetic load use --request-rate")
        return rates or (1.0,), ()
    return (rates, ()) if rates else ((), scales or (1.0,))
