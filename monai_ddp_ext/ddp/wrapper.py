"""`AutoDDP`, the DistributedDataParallel that users see."""

import inspect
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext.ddp.agreement import Agreement, Record
from monai_ddp_ext.ddp.auto import Averager
from monai_ddp_ext.ddp.buckets import MIB
from monai_ddp_ext.ddp.channels import lease
from monai_ddp_ext.ddp.contents import Contents, trained_parameters
from monai_ddp_ext.ddp.observation import Trait
from monai_ddp_ext.ddp.observer import all_trainable
from monai_ddp_ext.ddp.pinned import Guard
from monai_ddp_ext.ddp.placement import module_device
from monai_ddp_ext.ddp.policy import Decision
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import parse_options

_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
_NEED_TORCHS_REDUCER = ("delay_all_reduce_named_params", "param_to_hook_all_reduce", "mixed_precision")


class AutoDDP(DistributedDataParallel):
    """DistributedDataParallel that gives the right gradients for any network, with no flags.

    After every synchronised backward pass each rank holds the mean of all ranks' gradients, whichever parameters each
    used. A parameter that no rank used keeps `grad is None`.

    Args:
        module: the network, already on this worker's device.
        ddp_args, ddp_kwargs: torch's arguments. `device_ids` is inferred. `find_unused_parameters` and `static_graph`
            pin nothing, and "auto" has no need of them.
        mode: "auto", or one of torch's own modes: "default", "find_unused" or "static_graph".

    Example::

        network = AutoDDP(UNETR(1, 3, img_size=96).to(worker_device()))
        loss_function(network(image), label).backward()
        print(network.decision.mode, network.decision.unused)
    """

    def __init__(self, module: nn.Module, *ddp_args: Any, mode: str = "auto", **ddp_kwargs: Any) -> None:
        mode = parse_options({"mode": mode}).mode
        settings = dict(_SIGNATURE.bind(self, module, *ddp_args, **ddp_kwargs).arguments)
        del settings["self"]
        if not dist.is_initialized():
            raise UsageError(
                "AutoDDP needs a process group, and this process has joined none. Start it with `monai-ddp run` or "
                "torchrun, and call torch.distributed.init_process_group() before wrapping the network."
            )
        parameters = trained_parameters(module, getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        trainable = frozenset(name for name, parameter in parameters.items() if parameter.requires_grad)
        _place(parameters, settings, mode)
        settings.update(find_unused_parameters=mode == "find_unused", static_graph=mode == "static_graph")
        self.__dict__["_mode"] = mode
        if mode == "auto":
            _check_support(parameters, settings)
        ready = [parameter for parameter in parameters.values() if not nn.parameter.is_lazy(parameter)]
        with all_trainable(ready if mode == "auto" else []):
            super().__init__(**settings)
        if mode == "auto" and getattr(self, "_use_python_reducer", False):
            _refuse('torch.compile\'s optimize_ddp="python_reducer"')
        megabytes = max(settings.get("bucket_cap_mb_list") or [0]) or settings.get("bucket_cap_mb")
        self._bucket_cap = None if megabytes is None else int(megabytes * MIB)
        pinned = None if mode == "auto" else mode
        self._record = Record(type(module).__name__, pinned, trainable, logs=dist.get_rank(self.process_group) == 0)
        self._agreement: Agreement | None = None
        self._watch()

    @property
    def decision(self) -> Decision | None:
        """The torch mode that the steps so far need (`mode`, `reason`, `unused`); None before the first backward."""
        return self._record.decision

    def _watch(self) -> Agreement:
        """Start watching the parameters that the network has now."""
        if self._agreement:
            self._agreement.detach()
            channels = self._agreement.channels
        elif dist.get_world_size(self.process_group) > 1:
            channels = lease(self, self.process_group, self.device, with_data=self._mode == "auto")
        else:
            channels = None
        contents = Contents(self.module, self.parameters_to_ignore)
        if self._mode == "auto":
            self._agreement = Averager(contents, self._record, channels, self._bucket_cap)
        else:
            self._agreement = Guard(contents, self._record, channels, self.reducer)
        return self._agreement

    def _ddp_init_helper(self, *args: Any, **kwargs: Any) -> None:
        if self._mode == "auto":
            self.logger = self.reducer = None  # type: ignore[assignment]
            self._passing_sync_batchnorm_handle(self.module)
        else:
            super()._ddp_init_helper(*args, **kwargs)

    @torch._disable_dynamo
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            if self._agreement is None:
                self._watch()
            elif self._agreement.contents.outdated():
                self._watch().traits |= Trait.SUSPECT
            if self._mode != "auto":
                return super()._pre_forward(*inputs, **kwargs)
        if self.device_ids and (inputs or kwargs):
            moved, named = _to_kwargs(inputs, kwargs, self.device, self.use_side_stream_for_tensor_copies)
            return moved[0], named[0]
        return inputs, kwargs

    @torch._disable_dynamo
    def _post_forward(self, output: Any) -> Any:
        if torch.is_grad_enabled() and self._agreement:
            self._agreement.shares_buffers = self.broadcast_buffers
            self._agreement.forwarded(output, self.require_backward_grad_sync)
            if self._mode != "auto":
                return super()._post_forward(output)
        return output

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_agreement": None}


def _place(parameters: dict[str, nn.Parameter], settings: dict[str, Any], mode: str) -> None:
    """Check where the network is, and set `device_ids` and `output_device` to match."""
    devices = {name: parameter.device for name, parameter in parameters.items()}
    distinct = set(devices.values())
    if mode != "auto" and len(distinct) > 1 and len({device.type for device in distinct}) == 1:
        return
    device = module_device(
        devices,
        settings.get("device_ids"),
        backend=str(dist.get_backend(settings.get("process_group"))),
        current_gpu=_current_gpu(),
    )
    if device.type == "cpu":
        settings.update(device_ids=None, output_device=None)
    else:
        settings["device_ids"] = [device]


def _current_gpu() -> int | None:
    if not torch.cuda.is_available():
        return None
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _check_support(parameters: dict[str, nn.Parameter], settings: dict[str, Any]) -> None:
    for name in _NEED_TORCHS_REDUCER:
        if settings.get(name) is not None:
            _refuse(name)
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters.values()):
        _refuse("an optimizer that runs inside backward")


def _refuse(feature: str) -> NoReturn:
    raise UsageError(
        f'AutoDDP\'s mode "auto" does not support {feature}, which needs torch\'s own reducer. Pin a mode: '
        'mode="default", "find_unused" or "static_graph". `monai-ddp inspect` says which one the network needs.'
    )
