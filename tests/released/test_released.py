"""Files that earlier releases stored open, and training or serving goes on from them to the same results."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import opspack
from tests.released import programs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.pt"))
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def check(folder, name, actual):
    """Kernels for other instruction sets may differ in the last bit."""
    torch.testing.assert_close(actual, torch.load(folder / "results.pt")[name])


def unpickle(path):
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize("run", programs.RUNS)
def test_state_dicts(folder, run, device):
    model, optimizer = programs.build(run, device)
    for target, saved in zip((model, optimizer), torch.load(folder / f"{run}.state.pt"), strict=True):
        target.load_state_dict(saved)
    if (run, device) == ("bf16", "cuda"):  # A GPU rounds with other noise, so only the loaded tables are the same.
        saved = torch.load(folder / "bf16.state.pt")[0]
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0, check_device=False)
    else:
        check(folder, run, programs.go_on(model, optimizer))


@pytest.mark.parametrize("run", programs.RUNS)
def test_pickled_modules_and_optimizers(folder, run):
    check(folder, run, programs.go_on(*unpickle(folder / f"{run}.pickle.pt")))


def test_distributed_checkpoint(folder, device):
    model, optimizer = programs.build("adam", device)
    programs.load_distributed(model, optimizer, folder / "distributed")
    check(folder, "adam", programs.go_on(model, optimizer))


def test_compat_module(folder):
    loaded = programs.build_fbgemm()
    loaded.load_state_dict(torch.load(folder / "compat.state.pt"))
    for module in loaded, unpickle(folder / "compat.pickle.pt"):
        check(folder, "compat", programs.train_fbgemm(module, [2, 3]))


def test_quantized(folder, device):
    served = opspack.QuantizedTableBatchedEmbedding(programs.TABLES, programs.FORMATS, [0, 1, 1], device=device)
    served.load_state_dict(torch.load(folder / "quantized.state.pt"))
    check(folder, "quantized", programs.serve(served))
    check(folder, "quantized", programs.serve(unpickle(folder / "quantized.pickle.pt").to(device)))


def test_quantized_distributed_checkpoint(folder, tmp_path):
    """The first release stored no `usage`, so it takes the upgrade step of docs/quantized.md."""
    dcp.save(torch.load(folder / "quantized.state.pt"), checkpoint_id=tmp_path)
    served = opspack.QuantizedTableBatchedEmbedding(programs.TABLES, programs.FORMATS, [0, 1, 1])
    dcp.load(
        state := served.state_dict(), checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    served.load_state_dict(state)
    check(folder, "quantized", programs.serve(served))


def test_exported_program(folder):
    check(folder, "exported", list(torch.export.load(folder / "exported.pt2").module()(*programs.batch(6))))


def test_pair(folder, device):
    loaded = opspack.HostDeviceBufferPair((5, 3), torch.float16, device=device)
    loaded.load_state_dict(torch.load(folder / "pair.state.pt"))
    read = opspack.HostDeviceBufferPair.from_file(folder / "pair.bin", (5, 3), torch.float16, device)
    for pair in loaded, read, unpickle(folder / "pair.pickle.pt").to(device):
        check(folder, "pair", pair.host)
        check(folder, "pair", pair.dev.cpu())


def test_demo_checkpoint(folder, tmp_path, capsys):
    resumed = programs.run_demo(tmp_path, shutil.copy(folder / "demo.pt", tmp_path), 2)
    assert "Resumed from the checkpoint of epoch 1" in capsys.readouterr().out
    check(folder, "demo", resumed)


def test_files_hold_no_paths(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        assert not re.search(rb"/(home|root|tmp|usr|opt|work)/|site-packages", b"".join(contents)), path.name
