"""Threads, side streams and worker processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opspack
from tests.tbe import plain

SHAPES, ROWS = [(5000, 8), (9, 4)], [5000, 9]


def train(module, batch):
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters())
    for _ in range(10):
        module(*batch).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.weight.detach().cpu()


def test_threads_on_their_own_streams(device):
    def start(seed):
        torch.manual_seed(seed)
        return plain.build(SHAPES, device), plain.draw(ROWS, 2000, 9, device)

    def in_thread(started):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return train(*started)

    started = [start(seed) for seed in range(4)]
    expected = [train(*start(seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(in_thread, started), expected))


def test_a_fault_stays_in_its_thread():
    module, offsets = plain.build([(9, 4)]), torch.tensor([0, 1])

    def raises(id_):
        try:
            module(torch.tensor([id_]), offsets)
        except IndexError as error:
            return f"= {id_} is no row" in str(error)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(raises, [*range(18)] * 20)) == ([None] * 9 + [True] * 9) * 20


class Lookups(torch.utils.data.Dataset):
    def __init__(self):
        self.module, self.batch = plain.build(SHAPES), plain.draw(ROWS, 2000, 9)

    def __len__(self):
        return 1

    @torch.no_grad()
    def __getitem__(self, number):
        return self.module(*self.batch)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_data_loader_workers(context):
    dataset = Lookups()
    expected = dataset[0]  # So that a fork comes after the threads have started.
    (output,) = torch.utils.data.DataLoader(dataset, None, num_workers=1, multiprocessing_context=context, timeout=120)
    assert torch.equal(output, expected)
