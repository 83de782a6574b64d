"""`install()` and the launcher, each in a fresh process."""

import importlib
import textwrap

import pytest
import torch

from opspack import compat
from tests.compat.conftest import python


def write(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(textwrap.dedent(text))
    return file


def test_it_is_idempotent():
    module = importlib.import_module("fbgemm_gpu.split_embedding_configs")
    compat.install()
    assert importlib.import_module("fbgemm_gpu.split_embedding_configs") is module


def test_it_is_opt_in_refuses_a_loaded_fbgemm_and_wins_over_a_broken_one(tmp_path):
    write(tmp_path / "fbgemm_gpu" / "sparse_ops.py", "ON_DISK = True")
    write(tmp_path / "fbgemm_gpu" / "__init__.py", "from . import sparse_ops\nraise OSError('undefined symbol')")
    program = """
        import sys, types, torch, opspack.compat
        print("fbgemm_gpu" in sys.modules, hasattr(torch.ops.fbgemm, "invert_permute"))
        sys.modules["fbgemm_gpu"] = types.SimpleNamespace(__file__="somewhere")
        try:
            opspack.compat.install()
        except RuntimeError as error:
            print(str(error).split(",")[:2])
        del sys.modules["fbgemm_gpu"]
        try:
            import fbgemm_gpu
        except OSError as error:
            print(error)
        opspack.compat.install()
        from fbgemm_gpu import sparse_ops
        print(hasattr(sparse_ops, "ON_DISK"), torch.ops.fbgemm.invert_permute(torch.tensor([2, 0, 1])).tolist())
    """
    process = python("-c", textwrap.dedent(program), path=[tmp_path])
    assert process.stdout.splitlines() == [
        "False False",
        "['FBGEMM is already imported', ' from somewhere']",
        "undefined symbol",
        "False [1, 2, 0]",
    ], process.stderr


def test_the_launcher_runs_a_script_and_its_children(tmp_path):
    write(tmp_path / "broken" / "fbgemm_gpu.py", "raise OSError('undefined symbol')")
    write(tmp_path / "neighbour.py", "NAME = 'found'")
    script = """
        import multiprocessing, subprocess, sys
        import fbgemm_gpu.split_embedding_configs as configs, neighbour

        def child():
            print(configs.SparseType.INT4.bit_rate(), flush=True)

        if __name__ == "__main__":
            print(sys.argv[1:], neighbour.NAME, flush=True)
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            subprocess.run([sys.executable, "-c", "import fbgemm_gpu; print(fbgemm_gpu.__variant__)"])
            sys.exit(3)
    """
    file = write(tmp_path / "script.py", script)
    process = python("-m", "opspack.compat", file, "--help", "-m", path=[tmp_path / "broken"])
    assert process.stdout.splitlines() == ["['--help', '-m'] found", "4", "opspack"], process.stderr
    assert process.returncode == 3


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "usage:"), (["-m"], "usage:"), (["no.py"], "no script 'no.py'")]
)
def test_the_launcher_explains_itself(monkeypatch, arguments, message):
    monkeypatch.setattr("sys.argv", ["launcher", *arguments])
    with pytest.raises(SystemExit, match=message):
        importlib.import_module("opspack.compat.__main__").main()


def test_what_is_missing_raises_by_name():
    from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags

    with pytest.raises(NotImplementedError, match="SSDTableBatchedEmbeddingBags"):
        SSDTableBatchedEmbeddingBags([(4, 4)])
    with pytest.raises(NotImplementedError, match="prune_embedding_tables"):
        torch.ops.fbgemm.prune_embedding_tables(iter=None)
