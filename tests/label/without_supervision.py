"""What a Label training must do where there is no supervisor. Also a script, which Windows' Python runs."""

import re
import sys
from pathlib import Path

from monai_ddp_ext.demo.history import write_damaged_store
from tests.label.hosting import TinyServer

REQUEST = {"max_epochs": 3, "val_split": 0.25}


def fail_and_resume(server):
    """Two workers are asked for. The store is damaged, the first try raises and the second is killed."""
    write_damaged_store(server.folder("two") / "mlruns", "two")
    server.plan_fault("raise", rank=0, phase="train", epoch=2)
    status = server.train("two", REQUEST)
    assert status["status"] == "ERROR" and "the scanner is on fire" in "".join(status["details"]), server.output()
    assert (server.report("two")["cause"], server.report("two")["phase"]) == ("exception", "train")
    assert server.output().count("without supervision") == 1 and "Training on 1 worker(s)" in server.output()

    server.plan_fault("SIGKILL", rank=0, phase="validate", epoch=3)
    assert server.train_sync("two", **REQUEST).status_code == 500
    assert server.report("two")["cause"] == "killed" and "Resuming after epoch 1 of 3" in server.output()

    assert server.trained("two", **REQUEST)["epoch"] == 3
    assert server.report("two")["status"] == "finished"
    # If validations are slow, it was also saved just before that one.
    assert re.search(r"Resuming after (epoch 2|step \d+ of \d+ in epoch 3) of 3", server.output())
    assert server.output().count("without supervision") == 2, "once in the training's process, once in the server's"
    old, new = server.runs("two")
    assert (len(old.curves["train_mean_dice"]), new.status) == (5, "FINISHED")
    assert [step for step, _ in new.curves["val_mean_dice"]] == [1, 2, 3]
    server.infer("two", "icbm_00", server.log.with_name("label.nii.gz"))


if __name__ == "__main__":
    with TinyServer(Path(sys.argv[1])) as running:
        fail_and_resume(running)
