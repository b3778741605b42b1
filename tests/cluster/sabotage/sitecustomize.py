"""On PYTHONPATH, this changes a service from inside: at its start, or when a test signals it."""

import os
import signal
import sys
import threading
import time
from dataclasses import replace

POISON = [7] * 20


def change_steps(before_layer):
    from common.engine.runner.decoder import Decoder

    forward = Decoder.forward

    def changed(self, chunks, *more):
        for layer in forward(self, chunks, *more):
            before_layer(chunks)
            yield layer

    Decoder.forward = changed


def die_of_poison(chunks):
    if any(chunk.tokens == POISON for chunk in chunks):
        os._exit(1)


def miscompute():
    """The first layer's input is off by a thousandth, as if the machine had a bad part."""
    from common.engine.runner.decoder import Decoder

    read_input = Decoder._read_input

    def changed(self, chunks):
        read_input(self, chunks)
        residual, rows = self._space.residual, sum(len(chunk.tokens) for chunk in chunks)
        self.ops.from_numpy(self.ops.to_numpy(residual, rows) * 1.001, residual)

    Decoder._read_input = changed


def give_up_on_grammar_places():
    from common.grammar import matchers

    matchers._LARGE_WAIT_SECONDS = 0


STEPS_HELD = threading.Lock()


def hold_steps():
    """They go on at the next signal."""
    if STEPS_HELD.acquire(blocking=False):
        change_steps(lambda _: wait_while(STEPS_HELD.locked))
    else:
        STEPS_HELD.release()


def hinder_hedges():
    """A router gets a budget of two, and a worker holds its steps."""
    if hedging := sys.modules.get("router_svc.dispatch.hedging"):
        hedging._MOST_HEDGES = 2
    else:
        hold_steps()


def wait_while(condition):
    while condition():
        time.sleep(0.01)


def report_one_speed():
    from common.cluster.pace import Pace
    from common.engine.core.pacing import Pacing
    from common.machine.step_time import Speed, StepTime

    costs, to_proto = StepTime(step=1e-3, token=1e-4, sample=0, pair=0, read=0), Pace.to_proto
    Pace.to_proto = lambda self: to_proto(replace(self, speed=Speed(costs, costs)))
    # Routers admit prompts by this rate. What a worker measures is dropped.
    Pacing.prompt_tokens_per_second = property(lambda _: 1 / costs.token, lambda *_: None)


FAULTS = {
    "steps are held": hold_steps,
    "hedges are hindered": hinder_hedges,
    "grammar places are taken": give_up_on_grammar_places,
    "loop hangs": lambda: threading.Event().wait(),
    "engine hangs": lambda: change_steps(lambda _: threading.Event().wait()),
    "engine dies": lambda: change_steps(lambda _: 1 / 0),
    "layers are slow": lambda: change_steps(lambda _: time.sleep(1)),
    "arithmetic is off": miscompute,
    "poison kills": lambda: change_steps(die_of_poison),
}


def sabotage(*_):
    print("sabotaged", flush=True)
    FAULTS[os.environ["SABOTAGE"]]()


if "SABOTAGE" in os.environ:
    signal.signal(signal.SIGUSR1, sabotage)
if "EQUAL_SPEEDS" in os.environ:
    report_one_speed()
