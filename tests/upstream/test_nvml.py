"""What the inventory takes from `pynvml`. The tests of the inventory replace these very functions."""

import inspect
import re
import subprocess
import sys

import pynvml

from monai_ddp_ext.devices import nvml


def test_every_name_that_we_use_exists():
    used = set(re.findall(r"nvml\.((?:nvml|NVML)\w+)", inspect.getsource(nvml)))
    assert len(used) > 10
    assert used <= set(dir(pynvml))


def test_errors_carry_their_code_and_memory_has_its_fields():
    assert pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND).value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    assert {"total", "free"} <= {name for name, _ in pynvml.c_nvmlMemory_t._fields_}


def test_the_real_driver_or_its_absence_is_read_without_torch():
    code = "import sys; from monai_ddp_ext import devices, launch; devices.inventory(); launch.supervise"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
