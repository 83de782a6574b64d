"""Two gloo ranks on loopback run all scenarios in one spawn, each in a process group of its own."""

import datetime
import os
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import opspack
from opspack.tbe import gradient
from tests.distributed import dynamic, refusals  # noqa: F401  (they add scenarios)
from tests.distributed.models import Model
from tests.distributed.scenarios import SCENARIOS

RANKS = 2


def run(rank, names, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    for name in names:
        store = dist.FileStore(str(folder / f"{name}.store"), RANKS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=1))
        gradient._warned, outcome = False, ""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*into a dense tensor")
                SCENARIOS[name]()
            dist.barrier()
        except (Exception, pytest.fail.Exception):
            outcome = f"rank {rank}: {traceback.format_exc()}"
        (folder / f"{name}.{rank}").write_text(outcome, encoding="utf-8")
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The folder in which each rank has left the traceback, or nothing, of each scenario that was selected."""
    names = [item.callspec.id for item in request.session.items if item.function is test_two_ranks]
    torch.multiprocessing.spawn(run, (names, folder := tmp_path_factory.mktemp("ranks")), RANKS)
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(outcomes, name):
    if failures := "".join((outcomes / f"{name}.{rank}").read_text(encoding="utf-8") for rank in range(RANKS)):
        pytest.fail(failures, pytrace=False)


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        opspack.replicate(Model())
