import pytest

from monai_ddp_ext.devices.ranks import device_index
from monai_ddp_ext.errors import UsageError

TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}
SLURM = {"SLURM_PROCID": "7", "SLURM_LOCALID": "3"}
MASKED = {"CUDA_VISIBLE_DEVICES": "3"}


@pytest.mark.parametrize(
    ("env", "visible", "spawned", "index"),
    [
        ({}, 0, None, None),
        ({}, 4, None, 0),
        ({"LOCAL_RANK": "-1"}, 4, None, 0),
        (TORCHRUN, 0, None, None),
        (TORCHRUN, 4, None, 1),
        ({**TORCHRUN, "MONAI_DDP_DEVICE": "cpu"}, 4, None, None),
        ({**TORCHRUN, "SLURM_LOCALID": "0"}, 4, None, 1),
        ({"RANK": "6", "WORLD_SIZE": "8"}, 4, 2, 2),
        ({"SLURM_LOCALID": "0"}, 4, 2, 2),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, 4, 2, 2),
        (SLURM, 4, None, 3),
        ({**SLURM, **MASKED}, 1, None, 0),
        ({**SLURM, **MASKED, "LOCAL_RANK": "3"}, 1, None, 0),
        ({**SLURM, "SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "1"}, 1, None, 0),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2", "SLURM_LOCALID": "0"}, 4, None, 2),
        ({"RANK": "6", "WORLD_SIZE": "8"}, 1, None, 0),
    ],
)
def test_each_launcher_leads_to_the_local_gpu(env, visible, spawned, index):
    assert device_index(env, visible, spawned) == index


@pytest.mark.parametrize(
    ("env", "visible", "spawned", "words"),
    [
        ({**TORCHRUN, **MASKED}, 1, None, "no GPU of its own"),
        (MASKED, 1, 1, "no GPU of its own"),
        (SLURM, 2, None, "no GPU of its own"),
        ({**SLURM, **MASKED, "SLURM_GPUS_ON_NODE": "1"}, 1, None, "no GPU of its own"),
        ({"RANK": "1", "WORLD_SIZE": "8"}, 4, None, "Set LOCAL_RANK"),
        ({"LOCAL_RANK": "one"}, 4, None, "whole number"),
        ({**TORCHRUN, "MONAI_DDP_DEVICE": "cuda"}, 0, None, "Install a CUDA build"),
    ],
)
def test_a_gpu_is_never_shared_or_guessed(env, visible, spawned, words):
    with pytest.raises(UsageError, match=words):
        device_index(env, visible, spawned)
