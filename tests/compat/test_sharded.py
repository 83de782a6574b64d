"""Unchanged TorchRec programs, `sharded.py` and `collisions.py`, on several ranks. Each group of ranks starts once."""

import json
import socket
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.compat.conftest import needs_torchrec, python

pytestmark = needs_torchrec

SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel", "default", "mixed"]
CASES = [
    *(f"{kind}-{sharding}" for kind in ("pooled", "weighted", "sequence") for sharding in SHARDINGS),
    # TorchRec itself divides a row-wise mean of a variable batch by another feature's lengths.
    *(f"variable{'_sum' * (sharding == 'row_wise')}-{sharding}" for sharding in SHARDINGS),
    *("dedup-table_wise", "dedup-row_wise", "fp16_wire-table_wise"),
    # The ranks differ in batch size. Row-wise sharding would need a collective that gloo lacks.
    *("uneven-table_wise", "uneven_variable-table_wise", "uneven_variable-column_wise"),
]


# On one GPU the default plan is row-wise.
GPU_CASES = [case.replace("variable-default", "variable_sum-default") for case in CASES]
GPU_CASES += ["pooled-on_host", "variable-on_host"]
COLLISIONS = ["sequence", "pooled", "dedup", "hashed"]


def run(ranks, folder, cases, device="cpu", program="sharded.py"):
    """Returns a function that fails if a case did, on any rank."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")
    script = Path(__file__).with_name(program)
    process = python(*torchrun, "-m", "opspack.compat", script, folder, *cases, SHARDED_DEVICE=device, **loopback)
    files = [folder / f"rank{rank}.json" for rank in range(ranks)]
    reports = [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def check(case):
        failures = [report.get(case, f"the ranks ended early:\n{process.stderr[-4000:]}") for report in reports]
        assert not any(failures), "\n".join(filter(None, failures))

    return check


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def two_ranks(folder):
    return run(2, folder, ["save", *CASES])


@pytest.fixture(scope="module")
def one_gpu(tmp_path_factory):
    return run(1, tmp_path_factory.mktemp("gpu"), GPU_CASES, "cuda:0")


def skip_what_torchrec_lacks(case):
    if case in ("variable-data_parallel", "variable-default") and metadata.version("torchrec").startswith("1.6."):
        pytest.skip("TorchRec 1.6 cannot merge the outputs of several dense modules for a variable batch")


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_the_unsharded_model(two_ranks, case):
    skip_what_torchrec_lacks(case)
    two_ranks(case)


def test_a_checkpoint_resumes_on_another_world_size_and_plan(two_ranks, folder):
    two_ranks("save")
    run(1, folder, ["resume"])("resume")


@pytest.mark.gpu
@pytest.mark.parametrize("case", GPU_CASES)
def test_one_gpu_equals_the_unsharded_model(one_gpu, case):
    skip_what_torchrec_lacks(case)
    one_gpu(case)


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), pytest.param(1, "cuda:0", marks=pytest.mark.gpu)])
def test_managed_collision_collections_train(tmp_path, ranks, device):
    check = run(ranks, tmp_path, COLLISIONS, device, "collisions.py")
    for case in COLLISIONS:
        check(case)
