"""Train in float16 twice: left alone, and then with rank 1 killed on the way. The restart finishes the second."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler
from tests.gpu.workers.results import join, leave, record_network

EPOCHS, STEPS, WIDTH = 4, 5, 32


def train(rank, device, name, kill=False, tracked=False):
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH)]
    network = AutoDDP(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    # So large that some steps overflow and are skipped: the result then depends on the scaler's state.
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22, growth_interval=3)
    cases, losses = torch.randn(2, 4 * STEPS, WIDTH)[rank], []

    def step(engine, batch):
        batch = batch.to(device)
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype=torch.float16):
            output = network(batch)
        loss = (output.float() - batch).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
        return {"loss": loss.detach()}

    def die():
        dist.barrier()  # Rank 0 may still be saving the epoch before.
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = Engine(step)
    if tracked:
        store = f"sqlite:///{Path('mlflow.db').absolute()}"
        MLFlowHandler(store, output_transform=lambda output: output, close_on_complete=True).attach(trainer)
    if kill:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2 * STEPS + 2), die)
    state = {"network": network, "optimizer": optimizer, "scaler": scaler}
    ResilienceHandler(f"checkpoints_{name}", state=state).attach(trainer)
    trainer.run(DataLoader(cases, batch_size=4, shuffle=True), max_epochs=EPOCHS)
    record_network(network, file=name, scaler=scaler.state_dict(), losses=[loss.item() for loss in losses])


def main():
    torch.use_deterministic_algorithms(True)
    rank, device = join()
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first_attempt:
        train(rank, device, "unbroken")
    train(rank, device, "rank", kill=is_first_attempt, tracked=True)
    leave()


if __name__ == "__main__":
    main()
