"""A device with little memory: a part of the GPU, or without one, the device of `device.cpp`."""

import subprocess
import sys
import zlib
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """Once for each environment. It needs g++, and takes about half a minute."""
    library = Path(sys.prefix, f"capped_{torch.__version__}_{zlib.crc32(SOURCE.read_bytes()):08x}.so")
    if not library.exists():
        root, partial = Path(torch.__file__).parent, library.with_suffix(".partial")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, SOURCE, "-o", partial, *paths], check=True)
        partial.rename(library)
    return library


def set_cap(size):
    if device().type == "cuda":
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(device()).total_memory)
    else:
        torch.ops.capped.set_cap(size)


@cache
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("capped")
    module = SimpleNamespace(is_available=lambda: True, current_device=lambda: 0, device_count=lambda: 1)
    module.device, module.manual_seed_all, module._is_in_bad_fork = lambda _: nullcontext(), lambda _: None, bool
    torch._register_device_module("capped", module)
    torch.serialization.register_package(1, _tag, _restore)
    torch.library.impl("aten::convolution_overrideable", "PrivateUse1", _convolve)
    torch.library.impl("aten::convolution_backward_overrideable", "PrivateUse1", _convolve_backward)
    return torch.device("capped", 0)


def _tag(storage):
    return "capped:0" if storage.device.type == "capped" else None


def _restore(storage, location):
    return storage if location.startswith("capped") else None


def _convolve(image, weight, bias, *settings):
    return torch.convolution(image.cpu(), weight.cpu(), None if bias is None else bias.cpu(), *settings).to(device())


def _convolve_backward(gradient, image, weight, *settings):
    on_cpu = (each.cpu() for each in (gradient, image, weight))
    gradients = torch.ops.aten.convolution_backward(*on_cpu, [len(weight)], *settings)
    return tuple(None if each is None else each.to(device()) for each in gradients)
