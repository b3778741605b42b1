"""Under `--gpu-numerics cpu`, a card earns the CPU's fingerprint here, or its worker stops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

from common.engine.gpu.product_trials import MATMUL, format_trials
from common.engine.gpu.selftest import SelfTestError, must_run
from common.engine.gpu.trial import Trial
from common.engine.gpu.trials import attention_trials, other_trials
from common.engine.ops.cuda.exact.ops import ExactOps
from common.engine.ops.interface import Ops
from common.engine.selftest.formats import format_digest
from common.engine.selftest.numerics import numerics_digest
from common.engine.selftest.probes import probes_for
from common.model.quantization.formats import Format
from common.model.spec import ModelSpec

Check = Callable[[Ops], object]


class Unqueued:
    """Runs each of the native ops at once, since a trial does not keep what it has given them."""

    def __init__(self, native: Ops) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self._native, name)):
            return member

        def call(*arguments: Any, **options: Any) -> Any:
            result = member(*arguments, **options)
            self._native.run()
            return result

        return call


def certify_native_bits(ops: ExactOps, spec: ModelSpec, formats: Sequence[Format]) -> str:
    """Returns the digest of the card's arithmetic, which is then that of the host's native ops."""
    for name, check in _checks(ops, spec, formats):
        _compare(ops, name, check)
    digest = str(_compare(ops, "the self-test's model", numerics_digest))
    ops.reproducible = True
    return digest


def _checks(ops: Ops, spec: ModelSpec, formats: Sequence[Format]) -> Iterator[tuple[str, Check]]:
    """Single kernels come first, at the model's own shapes, so that a failure names one."""
    trials = MATMUL, *attention_trials(spec), *other_trials(spec), *format_trials(spec, formats)
    for trial in trials:
        yield trial.kernel, partial(_bits, trial)
    for own in formats:
        yield f"the product of {own.name} weights", partial(format_digest, format=own)
    for probe in probes_for(spec, ops):
        yield probe.name, probe.digest


def _bits(trial: Trial, ops: Ops) -> bytes:
    return trial.run(ops, trial.steps).tobytes()


def _compare(ops: ExactOps, name: str, check: Check) -> object:
    with must_run(name, ops.out_of_memory):
        found = check(ops)
    if found != check(cast(Ops, Unqueued(ops.native))):
        raise SelfTestError(f"{name} lacks the CPU's bits, which --gpu-numerics cpu asks for")
    return found
