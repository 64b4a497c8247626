"""Running a function before every collective of this process, whoever launches it and on whichever group.

`ProcessGroup.register_pre_hook` would miss groups that are made later, and only the newest torch has it. Every group
calls the dispatcher's `c10d` operators, so this registers a kernel for them that redispatches.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from monai_ddp_ext import patches
from monai_ddp_ext.compat import torch as torch_compat


@functools.cache  # The kernels last as long as the library. Removing them is not safe while another thread dispatches.
def before_every_collective(callback: Callable[[], None]) -> torch.library.Library | None:
    """None if this torch does not allow it."""
    if not torch_compat.COLLECTIVE_HOOK.available():
        return None
    # BackendSelect is the one key that every call has, in inference mode too, and that these operators leave unused.
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @torch._disable_dynamo
    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        callback()
        return operator.redispatch(keys & below, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    for namespace, _, name in (each.partition("::") for each in torch._C._dispatch_get_all_op_names()):
        if namespace == "c10d":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.c10d, packet), overload or "default")
            hooked = functools.partial(kernel, operator)
            patches.install("collective_order", library.impl, name, hooked, "BackendSelect", with_keyset=True)
    return library
