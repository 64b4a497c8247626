import re
import traceback as tracebacks
from pathlib import Path

import pytest

from monai_ddp_ext.diagnose.causes import CAUSES, classify, is_peer_error
from monai_ddp_ext.diagnose.logs.patterns import NOT_CAUSES, PATTERNS
from tests.diagnose.written_logs import DIRECT, OOM, PEER, TIMEOUT, caught, traceback


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OOM, "gpu_out_of_memory"),
        ("CUDA out of memory", "gpu_out_of_memory"),
        (caught(OOM) + DIRECT + traceback("RuntimeError: applying transform <Spacingd>"), "gpu_out_of_memory"),
        ("MemoryError", "host_out_of_memory"),
        ("OSError: [Errno 122] Disk quota exceeded: 'model.pt'", "disk_full"),
        ("sqlalchemy.exc.OperationalError: (sqlite3.OperationalError) database or disk is full", "disk_full"),
        ("FloatingPointError: loss is nan", "non_finite_loss"),
        ("RuntimeError: CUDA error: invalid device ordinal", "wrong_device"),
        (
            "RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
            "wrong_device",
        ),
        (
            "RuntimeError: Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) differ",
            None,
        ),
        (f"terminate called\n  what():  {TIMEOUT.format(1)}", "hang"),
        ("KeyError: 'label'", None),
        ("ValueError: loss is informative only", None),
        ("sqlite3.DatabaseError: database disk image is malformed", None),
        (traceback("TypeError: bad", source='log("CUDA out of memory")'), None),
        ("[W socket.cpp:436] [c10d] The server socket has failed to bind (Address already in use).", None),
        (PEER, None),
        ("", None),
    ],
)
def test_classify(text, cause):
    assert getattr(classify(text), "name", None) == cause


@pytest.mark.parametrize(
    ("text", "secondary"),
    [
        (PEER, True),
        (traceback(PEER), True),
        (caught(PEER) + DIRECT + traceback("RuntimeError: the step failed"), True),
        ("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.", True),
        (caught(OOM) + DIRECT + traceback(PEER), False),
        (traceback("EOFError: Ran out of input", file="/env/torch/serialization.py"), False),
        (traceback("ConnectionResetError: [Errno 104] Connection reset by peer", file="/env/lib/ssl.py"), False),
        (OOM, False),
    ],
)
def test_is_peer_error(text, secondary):
    assert is_peer_error(text) is secondary


def test_a_restart_helps_a_gpu_fault_but_not_a_failed_assertion():
    assert classify("RuntimeError: CUDA error: unspecified launch failure").transient
    assert not classify("RuntimeError: CUDA error: device-side assert triggered").transient


def test_our_own_errors():
    import torch

    from monai_ddp_ext.ddp import placement
    from monai_ddp_ext.ddp.analysis.policy import _FACTS
    from monai_ddp_ext.ddp.analysis.usage import Fact

    misplaced = placement._wrong(torch.device("cpu"), "the workers talk over NCCL")
    assert classify("".join(tracebacks.format_exception(misplaced))).name == "wrong_device"
    reasons = {fact: text for fact, _, text in _FACTS}
    for mode, fact, cause in [
        ("default", Fact.MISSED, "unused_parameters"),
        ("find_unused", Fact.TWICE, "ready_twice"),
        ("static_graph", Fact.CHANGED, "graph_changed"),
        ("default", Fact.UNFROZEN, "wrong_mode"),
    ]:
        assert classify(f'The pinned DDP mode "{mode}" cannot train UNet: head.weight {reasons[fact]}.').name == cause


def test_every_sign_names_a_cause_and_the_manual_has_every_cause():
    assert {pattern.alone or pattern.cause for pattern in PATTERNS} <= {*CAUSES, *NOT_CAUSES}
    manual = (Path(__file__).parents[2] / "docs" / "failures.md").read_text()
    section = manual.partition("\n## Causes\n")[2].partition("\n## ")[0]
    restarts = dict(re.findall(r"^\| `(\w+)` \| (yes|no)\b", section, re.MULTILINE))
    assert restarts == {name: "yes" if cause.transient else "no" for name, cause in CAUSES.items()}
