import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from opspack.transfer import HostDeviceBufferPair, raw_file
from tests.transfer.helpers import random_bits, same_bits


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.bin"


@pytest.mark.parametrize("side", ["host", "dev"])
def test_files_are_raw_bytes(device, side, path):
    data = np.arange(12, dtype=np.float16).reshape(3, 4)
    data.tofile(path)
    pair = HostDeviceBufferPair.from_file(path, (3, 4), torch.float16, device)
    assert pair.host.tolist() == pair.dev.tolist() == data.tolist()
    getattr(pair, side).mul_(2)
    pair.save(str(path))
    assert path.read_bytes() == (data * 2).tobytes()
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)], ids=str)
def test_round_trip(device, shape, dtype, path):
    data = random_bits(shape, dtype) if 0 not in shape else torch.empty(shape, dtype=dtype)
    HostDeviceBufferPair.from_tensor(data, device).save(path)
    assert same_bits(HostDeviceBufferPair.from_file(path, shape, dtype, device).dev, data)


@pytest.mark.parametrize("size", [0, 23, 25])
def test_file_of_the_wrong_size_changes_nothing(device, size, path):
    pair = HostDeviceBufferPair(6, fill=1, device=device)
    pair.host.fill_(2)
    path.write_bytes(bytes(size))
    with pytest.raises(ValueError, match=rf"has {size} bytes, but shape \[6\] of torch.float32 takes 24"):
        pair.load(path)
    assert (pair.host.tolist(), pair.dev.tolist()) == ([2] * 6, [1] * 6)


@pytest.mark.parametrize("side", ["host", "dev"])
def test_read_that_fails_halfway_loses_nothing(device, side, path, monkeypatch):
    pair = HostDeviceBufferPair(6, device=device)
    getattr(pair, side).fill_(2)
    path.write_bytes(bytes(24))
    read_into = raw_file.read_into
    monkeypatch.setattr(raw_file, "read_into", lambda *args: (os.truncate(path, 8), read_into(*args)))
    with pytest.raises(OSError, match="ended after 8 of 24 bytes"):
        pair.load(path)
    assert getattr(pair, "dev" if side == "host" else "host").tolist() == [0] * 6
    assert pair.state_dict()["contents"].tolist() == [2] * 6


def test_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"nothing was saved.*buffer\.bin") as caught:
        HostDeviceBufferPair(6).save(path)
    assert caught.value.errno == errno.ENOSPC
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


KILLED_WHILE_SAVING = """
import resource, signal, sys
from opspack.transfer import HostDeviceBufferPair
pair = HostDeviceBufferPair(2**20)
pair.state_dict()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
pair.save(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_kill_leaves_the_old_file(path):
    path.write_bytes(b"old")
    child = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, path], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGXFSZ
    assert sorted(file.stat().st_size for file in path.parent.iterdir()) == [3, 2**20]
    assert path.read_bytes() == b"old"


def test_save_keeps_links_and_permissions(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    HostDeviceBufferPair(2, torch.uint8, fill=7).save(link)
    assert link.is_symlink() and path.read_bytes() == b"\7\7"
    assert path.stat().st_mode & 0o777 == 0o640


def test_save_refuses_what_it_cannot_do(path):
    with pytest.raises(ValueError, match="is not a regular file"):
        HostDeviceBufferPair(2).save(path.parent)
    with pytest.raises(RuntimeError, match="meta device"):
        HostDeviceBufferPair(2, device="meta").save(path)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_files_need_no_second_copy(path):
    pair = HostDeviceBufferPair(2**21).fill_random_()
    pair.state_dict()
    tracemalloc.start()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        pair.save(path)
        pair.load(path)
        python_bytes = tracemalloc.get_traced_memory()[1] - before
        tracemalloc.stop()
    torch_bytes = max(event.cpu_memory_usage for event in profile.events())
    assert max(python_bytes, torch_bytes) < pair.host.nbytes // 8
