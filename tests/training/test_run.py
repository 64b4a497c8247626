"""What `run_training` does for a script. `tests/matrix` has what it does in every integration."""

import json

from monai_ddp_ext.devices import Inventory, choose
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.run import Training, run_training

SCRIPT = """
import json, os, random, signal
import numpy, torch
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
with open(f"drawn_{rank}_{attempt}", "w") as file:
    json.dump([random.random(), numpy.random.rand(), torch.rand(1).item()], file)
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
if (rank, attempt) == ("1", "0"):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_restart_draws_what_the_first_attempt_drew(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    placement = choose(Inventory(()), workers=2)
    training = Training(["train.py"], tmp_path / "state", Options(max_restarts=1), placement, job={"cwd": tmp_path})
    assert run_training(training).report.status == "finished"
    drawn = [[json.loads((tmp_path / f"drawn_{rank}_{n}").read_text()) for n in range(2)] for rank in range(2)]
    assert all(first == again for first, again in drawn)
    assert not set(drawn[0][0]) & set(drawn[1][0])
    assert sorted(path.name for path in (tmp_path / "state").iterdir()) == [
        "progress.html",
        "report.json",
        "status.json",
        "training.lock",
    ]
