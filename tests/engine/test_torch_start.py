"""A process's first large torch op is as exact as its second."""

import subprocess
import sys

import pytest

# Without the import, about one process in a hundred differs on an Intel CPU.
MANY_FIRST_CALLS = """
import os, numpy, torch
import common.engine.ops.reference

angles = torch.from_numpy(numpy.linspace(0, 600, 40_000, dtype="float32"))

def start():
    if pid := os.fork():
        return pid
    torch.set_num_threads(4)
    (angles + 1).sum()  # starts the threads, so that they reach the cosine together
    os._exit(not angles.cos().equal(angles.cos()))

differing = 0
for _ in range(250):
    differing += sum(os.waitpid(pid, 0)[1] != 0 for pid in [start() for _ in range(4)])
print(differing)
"""


@pytest.mark.slow
def test_first_call_from_many_threads_gives_what_later_ones_do():
    assert subprocess.check_output([sys.executable, "-c", MANY_FIRST_CALLS], text=True) == "0\n"
