import pytest
import torch

from monai_ddp_ext.ddp.placement import module_device
from monai_ddp_ext.diagnose.causes import classify
from monai_ddp_ext.errors import UsageError


def place(device, device_ids=None, backend="nccl", current_gpu=1):
    return module_device({"weight": torch.device(device)}, device_ids, backend=backend, current_gpu=current_gpu)


@pytest.mark.parametrize("device_ids", [None, [], [None], [1], ["cuda"], ["cuda:1"], [torch.device("cuda", 1)]])
def test_the_device_is_the_networks(device_ids):
    assert place("cuda:1", device_ids) == torch.device("cuda:1")


def test_a_process_that_never_chose_a_gpu_may_use_any():
    assert place("cuda:3", current_gpu=0).index == 3


def test_cpu_training_on_a_machine_with_gpus():
    assert place("cpu", ["cpu"], backend="cpu:gloo,cuda:nccl").type == "cpu"


@pytest.mark.parametrize(
    ("arguments", "fact"),
    [
        (("cuda:0",), "it is on cuda:0, but this worker's device is cuda:1"),
        (("cuda:0", [1]), "it is on cuda:0, but device_ids names cuda:1"),
        (("cuda:1", ["cpu"]), "device_ids names cpu"),
        (("cpu",), "NCCL, which needs a GPU"),
        (("cpu", [1], "gloo"), "it is on cpu, but device_ids names cuda:1"),
        (("meta",), "no weights there"),
    ],
)
def test_a_network_on_the_wrong_device_is_explained(arguments, fact):
    with pytest.raises(UsageError, match=f"{fact}.*worker_device") as caught:
        place(*arguments)
    assert classify(f"UsageError: {caught.value}").name == "wrong_device"


@pytest.mark.parametrize("device_ids", [[0, 1], ["gpu"], [1.5]])
def test_bad_device_ids(device_ids):
    with pytest.raises(UsageError, match="Leave device_ids out"):
        place("cuda:1", device_ids)
