"""A loop that hands us nothing, as an Auto3DSeg template's does."""

import pytest
import torch
from torch import nn

from monai_ddp_ext.auto3dseg.nan import NanWatch
from tests.ddp.running import ranks


@pytest.mark.parametrize(
    ("norm", "spoilt", "message"),
    [
        (nn.BatchNorm1d, range(30, 31), "running_mean.* NaN before a validation"),
        (nn.Identity, range(20, 99), "skipped the last 40 steps"),
        (nn.Identity, range(30, 31), None),
    ],
)
@ranks(1)  # in a process of its own, since the hook is global
def test_nan_stops_a_loop_when_it_validates(rank, norm, spoilt, message):
    def train():
        network = nn.Sequential(nn.Linear(2, 2), norm(2))
        optimizer, scaler = torch.optim.SGD(network.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for step in range(80):
            optimizer.zero_grad()
            scaler.scale(network.train()(torch.randn(4, 2) * (torch.nan if step in spoilt else 1)).std()).backward()
            scaler.step(optimizer)
            scaler.update()
            if step % 20 == 19:
                with torch.no_grad():
                    network.eval()(torch.randn(4, 2))
        return step

    assert train() == 79
    NanWatch()
    if message is None:
        assert train() == 79
    else:
        with pytest.raises(FloatingPointError, match=message):
            train()
