"""`script.py FOLDER`: rank 1 is slow and the score is zero. It trains until the file `fail` appears."""

import sys
import time
from pathlib import Path

import torch
from ignite.engine import Events
from ignite.metrics import Average
from monai.data import DataLoader
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import ValidationHandler

torch.distributed.init_process_group("gloo")
network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
loader = DataLoader([{"image": torch.rand(4), "label": torch.rand(4)} for _ in range(4)])
evaluator = SupervisedEvaluator("cpu", loader, network.module, key_val_metric={"dice": Average(lambda _: 0)})
optimizer, handlers = torch.optim.SGD(network.parameters(), 0.02), [ValidationHandler(1, evaluator)]
trainer = SupervisedTrainer("cpu", 50, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers)


@trainer.on(Events.ITERATION_STARTED)
def be_slow():
    if torch.distributed.get_rank() == 1:
        time.sleep(0.4)
        if Path(sys.argv[1], "fail").exists():
            raise ValueError("<script>document.title = 'ran'</script> & <b>the scanner</b> is on fire")


trainer.run()
