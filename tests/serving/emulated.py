"""A program that serves CUDA plans on the emulator. It has a process of its own, since it replaces the driver."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opspack.runtime.plans.tape import Binary
from opspack.serving import machine
from tests import emulator
from tests.serving import test_ops, test_packages
from tests.serving.loaded import Loaded, Refused, export


def binary(kernel):
    return Binary(f"{kernel.size}{kernel.path}\0".encode(), kernel.name, on_gpu=True)


def main(folder):
    source, driver = Path(__file__).with_name("driver.cpp"), folder / "libcuda.so.1"
    subprocess.run(["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver], check=True)
    ctypes.CDLL(str(driver), ctypes.RTLD_GLOBAL)
    patch, target = pytest.MonkeyPatch(), machine.target([])
    emulator.install(patch)
    patch.setattr(emulator._Kernel, "binary", property(binary))
    patch.setattr(machine, "target", lambda devices: target | {"gpu": 90})

    torch.manual_seed(0)
    for case in "dict", "select":
        (folder / case).mkdir()
        test_ops.test_bad_data_gets_the_words_of_python(case, "cpu", folder / case)
    test_packages.test_deltas_reach_static_and_dynamic_tables("cpu", folder)
    (folder / "many").mkdir()
    test_packages.test_one_package_serves_batches_whose_work_is_cut_in_either_way("cpu", folder / "many")

    patch.setattr(machine, "target", lambda devices: target | {"gpu": 80})
    model, arguments = test_ops.build("select", "cpu")
    other = Loaded(export(model, arguments(test_ops.Batch("cpu", 3, 3))), folder / "other")
    with pytest.raises(Refused, match="for a GPU of sm_80, but this one is sm_90"), other:
        pass


if __name__ == "__main__":
    main(Path(sys.argv[1]))
