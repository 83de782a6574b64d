"""Trains a small compiled model to predict clicks, and reports its AUC on a random tenth held out."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import opspack
from opspack.demo import data, ratings
from opspack.demo.model import DLRM
from opspack.demo.sequence import SequenceModel
from opspack.demo.training import CheckpointError, Run, held_out_auc

_MODELS = {"dlrm": DLRM, "sequence": SequenceModel}


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m opspack.demo", description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="RATINGS_FILE", help="MovieLens ratings (default: generated clicks)")
    add("--model", choices=_MODELS, default="dlrm", help="pool the history, or attend to it (default: dlrm)")
    add("--epochs", type=int, default=4, help="passes over the data, counting those in the checkpoint (default: 4)")
    add("--checkpoint", type=Path, help="saved after each epoch, and resumed if it exists (default: a temporary file)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--plain", action="store_true", help="train the same model in plain PyTorch, to compare")
    add("--quantize", choices=["int8", "int4"], help="then quantize the tables, and compare AUC and size")
    add("--seed", type=int, default=0, help="for the initial weights and the held-out tenth (default: 0)")
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {arguments.epochs}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU; pass --device cpu")
    if arguments.quantize and arguments.plain:
        parser.error(f"--quantize {arguments.quantize} needs opspack's tables; leave out --plain")
    return arguments


def _samples(arguments: argparse.Namespace) -> data.Samples:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    found = ratings.read(arguments.file) if arguments.file else data.generate(arguments.seed)
    samples = data.Samples(found, arguments.seed, device)
    if len(samples.clicks[samples.held_out].unique()) < 2:
        raise ratings.RatingsError(
            f"{arguments.file} has {len(found.clicks)} ratings, {int(found.clicks.sum())} of them 4 or more, which "
            "leaves the held-out tenth without both clicks and non-clicks; pass a file with more of each"
        )
    print(
        f"{len(found.clicks):,} ratings by {samples.user_count:,} users of {samples.item_count:,} items, "
        f"{found.clicks.mean():.0%} clicks. Training on {device}; the first step compiles.",
        flush=True,
    )
    return samples


def _train(arguments: argparse.Namespace, checkpoint: Path) -> None:
    samples, rates = _samples(arguments), []
    # A temporary checkpoint is resumed half-way, into a fresh model and optimizer, to show that it works.
    for epochs in [arguments.epochs] if arguments.checkpoint else [arguments.epochs // 2, arguments.epochs]:
        torch.manual_seed(arguments.seed)
        model = _MODELS[arguments.model](samples.user_count, samples.item_count, arguments.plain)
        run = Run(model, samples, checkpoint)
        run.train(epochs)
        rates += run.rates
    if rates:
        print(f"{statistics.median(rates):,.0f} samples a second in the median step")
    print(f"AUC {held_out_auc(run.model, samples):.3f}")
    if arguments.quantize:
        _quantize(run.model, samples, arguments.quantize)


def _quantize(model: torch.nn.Module, samples: data.Samples, format: str) -> None:
    trained = model.embedding
    assert isinstance(trained, opspack.EmbeddingDict)
    served = opspack.QuantizedTableBatchedEmbedding.from_float(trained, format)
    for label, embedding in ("fp32", trained), (format, served):
        model.embedding = embedding
        print(f"{label} tables: {embedding.weight.nbytes:,} bytes, AUC {held_out_auc(model, samples):.4f}")


def main(argv: list[str] | None = None) -> None:
    arguments = _arguments(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="opspack-demo-") as folder:
            _train(arguments, arguments.checkpoint or Path(folder) / "checkpoint.pt")
    except (ratings.RatingsError, CheckpointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
