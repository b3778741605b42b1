"""What a rank says when an exchange fails."""

import pytest
import torch

from common.engine.core.events import EngineError
from common.engine.sharding.links import Links
from common.model.shards import Grid


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "ran out of device memory in an exchange"),
        (RuntimeError("Connection closed by peer"), "lost touch with another rank"),
    ],
)
def test_running_out_of_memory_is_not_taken_for_a_lost_rank(monkeypatch, error, said):
    def fail(*_, **__):
        raise error

    links = Links(Grid((0, 1), 2), 0, 1, torch.device("cpu"))
    monkeypatch.setattr(torch, "empty_like", fail)
    with pytest.raises(EngineError, match=said):
        links.gather(torch.zeros(4), [4, 4])
