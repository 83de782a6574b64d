"""Stores a release's files for `test_released.py`: `python -m tests.released.store tests/released/<commit>`.

Run it once for each release, with that release imported and with the oldest torch that it supports. Stored files
are never rewritten.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import opspack
from tests.released import programs


def store_training(results):
    for run in programs.RUNS:
        model, optimizer = programs.build(run)
        programs.train(model, optimizer, [0, 1, 2])
        optimizer.param_groups[0]["lr"] = 0.2
        torch.save([model.state_dict(), optimizer.state_dict()], f"{run}.state.pt")
        torch.save([model, optimizer], f"{run}.pickle.pt")
        if run == "adam":
            programs.save_distributed(model, optimizer, "distributed")
        results[run] = programs.go_on(model, optimizer)


def store_fbgemm(results):
    module = programs.build_fbgemm()
    programs.train_fbgemm(module, [0, 1])
    torch.save(module.state_dict(), "compat.state.pt")
    torch.save(module, "compat.pickle.pt")
    results["compat"] = programs.train_fbgemm(module, [2, 3])


def store_serving(results):
    trained = programs.build("adam")[0].embedding
    served = opspack.QuantizedTableBatchedEmbedding.from_float(trained, programs.FORMATS)
    torch.save(served.state_dict(), "quantized.state.pt")
    torch.save(served, "quantized.pickle.pt")
    model = programs.Served(trained, served)
    program = torch.export.export(model, programs.batch(0))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, "exported.pt2")
    results["exported"] = [result.detach() for result in model(*programs.batch(6))]
    results["quantized"] = programs.serve(served)


def store_pair(results):
    results["pair"] = torch.randn(5, 3).half()
    pair = opspack.HostDeviceBufferPair.from_tensor(results["pair"])
    torch.save(pair.state_dict(), "pair.state.pt")
    torch.save(pair, "pair.pickle.pt")
    pair.save("pair.bin")


def store_demo(results):
    with tempfile.TemporaryDirectory() as name:
        programs.run_demo(Path(name), Path("demo.pt"), 1)
        results["demo"] = programs.run_demo(Path(name), shutil.copy("demo.pt", name), 2)


def main(folder):
    os.mkdir(folder)
    os.chdir(folder)  # Distributed checkpoint stores the path that it is given.
    torch.manual_seed(0)
    results = {}
    for store in store_training, store_fbgemm, store_serving, store_pair, store_demo:
        store(results)
    torch.save(results, "results.pt")


if __name__ == "__main__":
    main(sys.argv[1])
