"""A hand-written loop with the habits of the stock templates. It knows nothing of monai-ddp-ext.

Like them, it takes GPUs for workers, builds DistributedDataParallel itself, calls MLflow directly, saves its
overrides into its config, and appends each best score to progress.yaml.
"""

import os
from pathlib import Path

import fire
import mlflow
import torch
import torch.distributed as dist
import yaml
from monai.auto3dseg.utils import datafold_read
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader, DistributedSampler
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.transforms import Compose, LoadImaged, NormalizeIntensityd
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

LOAD = Compose([LoadImaged(["image", "label"], ensure_channel_first=True), NormalizeIntensityd("image")])


def read_config(files, overrides):
    config = ConfigParser(ConfigParser.load_config_files(files))
    config.update(overrides)
    return config


def mean_dice(network, cases, device):
    network.eval()
    scores = []
    for case in cases:
        logits = network(case["image"][None].to(device))
        predicted, label = logits.argmax(1, keepdim=True), case["label"][None].to(device)
        scores.append(compute_dice(predicted, label, include_background=False, num_classes=logits.shape[1]).nanmean())
    return float(torch.stack(scores).nanmean())


def run(config_file, **overrides):
    files = config_file.split(",") if isinstance(config_file, str) else config_file
    setting = read_config(files, overrides).get_parsed_content
    rank = local_rank = 0
    if dist.is_torchelastic_launched() and (torch.cuda.device_count() > 1 or setting("backend") == "gloo"):
        dist.init_process_group(backend=setting("backend"), init_method="env://")
        rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
    device = torch.device(local_rank) if torch.cuda.is_available() else torch.device("cpu")

    model = network = setting("network").to(device)
    first_epoch, best = setting("start_epoch"), setting("best_metric")
    if weights := setting("pretrained_ckpt_name") or (setting("finetune#enabled") and setting("finetune#ckpt_name")):
        network.load_state_dict(torch.load(weights, map_location=device)["state_dict"])
        first_epoch += 1
    if dist.is_initialized():
        model = DistributedDataParallel(network, device_ids=None if setting("backend") == "gloo" else [local_rank])

    folds = datafold_read(setting("data_list_file_path"), setting("data_file_base_dir"), setting("fold"))
    training, validation = (CacheDataset(cases, LOAD, progress=False) for cases in folds)
    sampler = DistributedSampler(training) if dist.is_initialized() else None
    loader = DataLoader(training, sampler=sampler, shuffle=sampler is None)
    optimizer = setting("optimizer", instantiate=False).instantiate(params=model.parameters())
    scheduler = LambdaLR(optimizer, lambda epoch: setting("learning_rate_decay") ** epoch)
    scheduler.last_epoch = first_epoch
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)

    folder = Path(setting("ckpt_path"))
    if rank == 0:
        folder.mkdir(exist_ok=True)
        ConfigParser.export_config_file(read_config(files[0], overrides).get(), files[0], fmt="yaml", sort_keys=False)
        mlflow.set_tracking_uri(setting("mlflow_tracking_uri"))
        mlflow.set_experiment(setting("mlflow_experiment_name"))
        mlflow.start_run(run_name=f"tissue - fold{setting('fold')} - train")

    for epoch in range(first_epoch, setting("num_epochs")):
        if sampler:
            sampler.set_epoch(epoch)
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_function(model(batch["image"].as_tensor().to(device)), batch["label"].as_tensor().to(device))
            loss.backward()
            optimizer.step()
        if rank == 0:
            with torch.no_grad():
                score = mean_dice(network, validation, device)
            print(f"Epoch {epoch}: loss {loss.item():.3f}, Dice {score:.3f}", flush=True)
            mlflow.log_metric("train/loss", loss.item(), step=epoch)
            mlflow.log_metric("val/acc", score, step=epoch)
            checkpoint = {"state_dict": network.state_dict(), "epoch": epoch, "best_metric": score}
            if score > best:
                best = score
                torch.save(checkpoint, folder / "model.pt")
                with (folder / "progress.yaml").open("a") as progress:
                    yaml.dump([{"best_avg_dice_score": best, "best_avg_dice_score_epoch": epoch}], progress)
            torch.save(checkpoint, folder / "model_final.pt")
        scheduler.step()

    if rank == 0:
        mlflow.end_run()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    fire.Fire()
