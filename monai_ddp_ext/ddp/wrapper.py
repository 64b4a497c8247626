"""`AutoDDP`, the DistributedDataParallel that users see."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.ddp.agreement import Record
from monai_ddp_ext.ddp.analysis.guard import Guard
from monai_ddp_ext.ddp.analysis.observer import all_trainable
from monai_ddp_ext.ddp.analysis.policy import Decision
from monai_ddp_ext.ddp.analysis.usage import Trait
from monai_ddp_ext.ddp.auto import Averager
from monai_ddp_ext.ddp.contents import Contents, trained_parameters
from monai_ddp_ext.ddp.nan_warning import NanWarning
from monai_ddp_ext.ddp.placement import current_gpu, module_device
from monai_ddp_ext.ddp.reducer.buckets import MIB
from monai_ddp_ext.ddp.reducer.coordinator import GroupLink
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import parse_options

_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
_BUCKET_MEGABYTES = 25  # torch's default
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
        torch_compat.MODULE_TABLES.require(module)
        if mode != "auto":
            torch_compat.PINNED_MODE.require()
        parameters = trained_parameters(module, getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        trainable = frozenset(name for name, parameter in parameters.items() if parameter.requires_grad)
        self._record = Record(type(module).__name__, None if mode == "auto" else mode, trainable)
        self._place(parameters, settings)
        for name in _NEED_TORCHS_REDUCER:
            if settings.get(name) is not None:
                self._require_pinned(name)
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters.values()):
            self._require_pinned("an optimizer that runs inside backward")

        settings.update(find_unused_parameters=mode == "find_unused", static_graph=mode == "static_graph")
        built = [each for each in parameters.values() if not isinstance(each, nn.UninitializedParameter)]
        with all_trainable([] if self._record.pinned else built):
            super().__init__(**settings)
        if getattr(self, "_use_python_reducer", False):
            self._require_pinned('torch.compile\'s optimize_ddp="python_reducer"')
        megabytes = max(settings.get("bucket_cap_mb_list") or [0]) or settings.get("bucket_cap_mb")
        self._bucket_cap = int((_BUCKET_MEGABYTES if megabytes is None else megabytes) * MIB)
        link = GroupLink(self.process_group, self.device)
        self._watch(link)
        link.connect(self._watcher)
        link.control.connect()
        if link.size == dist.get_world_size():  # All ranks must set Ignite up in the same way.
            _adapt_ignite()

    @property
    def decision(self) -> Decision | None:
        """The torch mode that the steps so far need (`mode`, `reason`, `unused`); None before the first backward."""
        return self._record.decision

    def _place(self, parameters: dict[str, nn.Parameter], settings: dict[str, Any]) -> None:
        """Check where the network is, and set `device_ids` and `output_device` to match."""
        devices = {name: parameter.device for name, parameter in parameters.items()}
        distinct = set(devices.values())
        if self._record.pinned and len(distinct) > 1 and len({device.type for device in distinct}) == 1:
            return
        backend = str(dist.get_backend(settings.get("process_group")))
        device = module_device(devices, settings.get("device_ids"), backend=backend, current_gpu=current_gpu())
        if device.type == "cpu":
            settings.update(device_ids=None, output_device=None)
        else:
            settings["device_ids"] = [device]

    def _watch(self, link: GroupLink) -> None:
        """Start watching the parameters that the network has now."""
        contents = Contents(self.module, self.parameters_to_ignore)
        self._nan_warning = NanWarning(self._record.network, list(self.module.parameters()), link.rank)
        self._watcher: Guard | Averager
        if self._record.pinned:
            self._watcher = Guard(contents, self._record, link, getattr(self, "reducer", None))
        else:
            self._watcher = Averager(contents, self._record, link, self._bucket_cap)

    def _ddp_init_helper(self, *args: Any, **kwargs: Any) -> None:
        if self._record.pinned:
            super()._ddp_init_helper(*args, **kwargs)
        else:
            self.logger = self.reducer = None
            self._passing_sync_batchnorm_handle(self.module)

    @torch._disable_dynamo
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        records = torch.is_grad_enabled()
        if records and self._watcher.contents.outdated():
            self._watcher.detach()
            self._watch(self._watcher.link)
            self._watcher.traits |= Trait.SUSPECT
        self._nan_warning.look()
        self._watcher.inputs = (inputs, kwargs) if records else None
        if isinstance(self._watcher, Guard):
            if records and not self.require_backward_grad_sync:
                self._watcher.check_accumulation()
            return super()._pre_forward(*inputs, **kwargs)
        if self.device_ids and (inputs or kwargs):
            moved, named = _to_kwargs(inputs, kwargs, self.device, self.use_side_stream_for_tensor_copies)
            return moved[0], named[0]
        return inputs, kwargs

    @torch._disable_dynamo
    def _post_forward(self, output: Any) -> Any:
        if self._record.pinned:
            output = super()._post_forward(output)
        if torch.is_grad_enabled():
            self._watcher.shares_buffers = self.broadcast_buffers and not hasattr(self, "buffer_hook")
            self._watcher.forwarded(output, self.require_backward_grad_sync)
        return output

    def will_sync_module_buffers(self) -> bool:
        """Whether torch sends buffers in a forward pass. Normally we do, when a backward pass ends."""
        torchs = isinstance(self._watcher, Guard) and (self._watcher.paused or hasattr(self, "buffer_hook"))
        return torchs and super().will_sync_module_buffers()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_watcher"], state["_nan_warning"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # One rank alone may make a copy, so the copy connects to the others only in its first backward pass.
        self._watch(GroupLink(self.process_group, self.device))

    def join(self, *args: Any, **kwargs: Any) -> Any:
        self._require_pinned("join() for uneven inputs")
        return super().join(*args, **kwargs)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._require_pinned("join() for uneven inputs")
        assert isinstance(self._watcher, Guard)
        return self._watcher.pause_for(super().join_hook(**kwargs))

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self._require_pinned("communication hooks (register_comm_hook)")
        super().register_comm_hook(state, hook)
        if hook.__name__ == "post_localSGD_hook":  # lets weights drift on purpose
            self._watcher.drift = None

    def _register_builtin_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        self._require_pinned("communication hooks (_register_builtin_comm_hook)")
        super()._register_builtin_comm_hook(*args, **kwargs)

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        self._require_pinned("communication hooks (_register_buffer_comm_hook)")
        super()._register_buffer_comm_hook(*args, **kwargs)

    def _set_static_graph(self) -> None:
        """Older scripts call this to set `static_graph`. Like that argument, it does not pin a mode."""
        if self._record.pinned == "static_graph" and not self.static_graph:
            super()._set_static_graph()

    def _get_ddp_logging_data(self) -> Any:
        """Figures of torch's reducer, which Lightning asks for at the end of a run."""
        return super()._get_ddp_logging_data() if self._record.pinned else {}

    def _require_pinned(self, feature: str) -> None:
        if not self._record.pinned:
            raise UsageError(
                f"AutoDDP's mode \"auto\" does not support {feature}, which only torch's own reducer does. Pin a mode: "
                'mode="default", "find_unused" or "static_graph". `monai-ddp inspect` says which one a network needs.'
            )


@cache
def _adapt_ignite() -> None:
    """For a script under another launcher. A supervised worker has done this already."""
    after_import(ignite_compat.NATIVE_MODEL, ignite_compat.set_up_without_collectives)
