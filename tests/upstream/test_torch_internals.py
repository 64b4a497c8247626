"""Private parts of torch's tensors, modules and DistributedDataParallel that AutoDDP and `inspect` use."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from monai_ddp_ext.compat import torch as torch_compat
from tests.ddp.running import ranks
from tests.handlers.ranks import on_ranks


def test_a_tensor_subclass_can_be_bypassed():
    image = MetaTensor(torch.ones(1))
    with torch._C.DisableTorchFunctionSubclass():
        assert type(image * 2) is torch.Tensor
    assert type(image * 2) is MetaTensor


def test_a_function_can_be_kept_from_the_compiler():
    seen = []

    @torch._disable_dynamo
    def look():
        seen.append(torch.compiler.is_dynamo_compiling())

    torch.compile(lambda x: (look(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [False]


def test_a_tensor_lists_its_hooks_and_counts_its_sparse_entries():
    weight = torch.ones(2, requires_grad=True)
    for _ in range(2):
        weight.register_post_accumulate_grad_hook(print)
    assert len(weight._post_accumulate_grad_hooks) == 2
    assert torch.tensor([0.0, 3, 0, 4]).to_sparse()._nnz() == 2


def test_a_module_keeps_its_contents_in_tables_that_stay():
    module = nn.Module()
    tables = module._parameters, module._buffers, module._modules
    module.weight, module.layer = nn.Parameter(torch.ones(1)), nn.Identity()
    module.register_buffer("count", torch.ones(1))
    assert [list(table) for table in tables] == [["weight"], ["count"], ["layer"]]


def test_layers_of_every_dimension_share_a_base():
    assert all(issubclass(kind, nn.modules.conv._ConvNd) for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d))
    assert all(issubclass(kind, nn.modules.batchnorm._BatchNorm) for kind in (nn.BatchNorm3d, nn.SyncBatchNorm))


def test_nested_inputs_are_moved_and_flattened():
    x = torch.ones(1)
    (inputs,), (named,) = _to_kwargs(([x],), {"mask": x}, torch.device("meta"), False)
    assert inputs[0][0].is_meta and named["mask"].is_meta
    assert tree_leaves({"a": [x, (2,)]}) == [x, 2]


@ranks(2)
def test_tensors_of_several_types_are_broadcast_in_place(rank):
    tensors = [torch.tensor([rank + 0.5]), torch.tensor([rank + 7])]
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 1 << 20, 0)
    assert [tensor.item() for tensor in tensors] == [0.5, 7]


@ranks(2)
def test_without_its_hooks_the_reducer_leaves_gradients_local(rank):
    model = DistributedDataParallel(nn.Linear(1, 1))
    model.reducer._remove_autograd_hooks()
    model(torch.tensor([rank + 1.0])).backward()
    assert model.module.weight.grad.item() == rank + 1


@ranks(1)
def test_ddp_refuses_sync_batchnorm_on_the_cpu(rank):
    model = DistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        model._passing_sync_batchnorm_handle(nn.SyncBatchNorm(1))


@ranks(1)
def test_the_attributes_that_torch_sets_on_a_network_and_its_wrapper(rank):
    network = nn.Linear(1, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["bias"])
    assert list(network._ddp_params_and_buffers_to_ignore) == ["bias"]
    _apply_optimizer_in_backward(torch.optim.SGD, [network.weight], {"lr": 1})
    assert len(network.weight._in_backward_optimizers) == 1
    torch._dynamo.config.optimize_ddp = "python_reducer"
    assert DistributedDataParallel(nn.Linear(1, 1))._use_python_reducer


@ranks(1)
def test_the_methods_that_need_torchs_reducer(rank):
    model = DistributedDataParallel(nn.Linear(1, 1))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model._register_buffer_comm_hook(None, print)
    model._set_static_graph()
    facts = model._get_ddp_logging_data()
    assert "FP16_COMPRESS" in facts["comm_hook"] and hasattr(model, "buffer_hook") and model.static_graph


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_a_groups_timeout_can_be_read(level):
    """From the `_timeout` of the back end that `_get_backend` gives."""

    def timeout():
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        return torch_compat.group_timeout(dist.new_group(timeout=given), torch.device("cpu"))

    given = timedelta(seconds=77)
    assert on_ranks(1, timeout) == [given]
