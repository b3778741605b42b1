"""The training example runs as it is written, and its reward rises."""

import re
import sys
from pathlib import Path
from statistics import fmean

import pytest

from tests.cluster.harness import REAL_MODEL, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("flags", "most_gap"), [((), 0.02), (("--merge",), 0.15)], ids=["adapter", "merged"]
)
def test_reward_rises_and_the_server_keeps_up_with_the_trainer(launch, tmp_path, flags, most_gap):
    cluster = launch.serve(REAL_MODEL, allowed_lora_paths=tmp_path)
    arguments = (tmp_path, "--target", cluster.target, *flags)
    done = run(*arguments, command=(sys.executable, EXAMPLE), timeout=1100)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"reward (\S+) +logprob gap (\S+)", done.stdout)
    rewards, gaps = (list(map(float, column)) for column in zip(*steps, strict=True))
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2
    assert max(gaps) < most_gap  # merged weights are rounded to bfloat16
    cluster.assert_untroubled()
