"""Trains a small compiled model to predict clicks, or each user's next item, and scores it on held-out ratings."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import opspack
from opspack.demo import data, ranking, ratings
from opspack.demo.model import DLRM
from opspack.demo.next_item import NextItemModel
from opspack.demo.raw_ids import RawSamples
from opspack.demo.sequence import SequenceModel
from opspack.demo.training import CheckpointError, Run, held_out_auc

_MODELS = {"dlrm": DLRM, "sequence": SequenceModel}


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m opspack.demo", description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="RATINGS_FILE", help="MovieLens ratings (default: generated clicks)")
    add(
        "--model",
        choices=[*_MODELS, "next-item"],
        default="dlrm",
        help="pool the history, attend to it, or predict the next item (default: dlrm)",
    )
    add("--activation", choices=["silu", "softmax"], help="of next-item's attention (default: silu)")
    add("--epochs", type=int, help="passes over the data, counting the checkpoint's (default: 4; for next-item, 10)")
    add("--checkpoint", type=Path, help="saved after each epoch, and resumed if it exists (default: a temporary file)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--plain", action="store_true", help="train the same model in plain PyTorch, to compare")
    add("--ids", choices=["dynamic", "folded"], help="hash the ids to 64 bits, for dynamic tables or modulo the rows")
    add("--room", type=float, metavar="SHARE", help="with --ids, the item table's rows for each item (default: 1)")
    add("--quantize", choices=["int8", "int4"], help="then quantize the tables, and compare score and size")
    add("--seed", type=int, default=0, help="for the initial weights and the held-out tenth (default: 0)")
    arguments = parser.parse_args(argv)
    if arguments.activation and arguments.model != "next-item":
        parser.error(f"--activation has no effect on --model {arguments.model}; pass --model next-item")
    if arguments.epochs is None:
        arguments.epochs = 10 if arguments.model == "next-item" else 4
    if arguments.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {arguments.epochs}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU; pass --device cpu")
    if arguments.quantize and arguments.plain:
        parser.error(f"--quantize {arguments.quantize} needs opspack's tables; leave out --plain")
    if arguments.ids and (arguments.plain or arguments.model != "dlrm"):
        parser.error(f"--ids {arguments.ids} needs the DLRM on opspack's tables; leave out --plain and --model")
    if arguments.room is not None and not (arguments.ids and 0 < arguments.room <= 100):
        parser.error(f"--room needs --ids, and must be above 0 and at most 100, got {arguments.room}")
    return arguments


def _histories(arguments: argparse.Namespace, device: torch.device) -> ranking.Histories:
    found = ratings.read(arguments.file) if arguments.file else ranking.generate(arguments.seed)
    histories = ranking.Histories(found, device)
    if not len(histories.training):
        raise ratings.RatingsError(f"{arguments.file} has no user with 3 or more ratings; pass longer histories")
    print(
        f"{len(found.items):,} ratings; {len(histories.training):,} histories of {histories.item_count:,} items. "
        f"Training on {device}; the first steps compile.\nMost popular: {histories.rank(histories.most_popular)}",
        flush=True,
    )
    return histories


def _samples(arguments: argparse.Namespace, device: torch.device) -> data.Samples:
    found = ratings.read(arguments.file) if arguments.file else data.generate(arguments.seed)
    kind = partial(RawSamples, arguments.ids, arguments.room or 1) if arguments.ids else data.Samples
    samples = kind(found, arguments.seed, device)
    if len(samples.clicks[samples.held_out].unique()) < 2:
        raise ratings.RatingsError(
            f"{arguments.file} has {len(found.clicks)} ratings, {int(found.clicks.sum())} of them 4 or more, which "
            "leaves the held-out tenth without both clicks and non-clicks; pass a file with more of each"
        )
    print(
        f"{len(found.clicks):,} ratings by {samples.user_count:,} users of {samples.item_count:,} items, "
        f"{found.clicks.mean():.0%} clicks. Training on {device}; the first steps compile.",
        flush=True,
    )
    return samples


def _start(arguments: argparse.Namespace, samples: data.Samples | ranking.Histories, checkpoint: Path) -> Run:
    torch.manual_seed(arguments.seed)
    if isinstance(samples, ranking.Histories):
        model = NextItemModel(samples.item_count, arguments.activation or "silu", arguments.plain)
        return ranking.NextItemRun(model, samples, checkpoint)
    clicks = _MODELS[arguments.model](samples.user_count, samples.item_count, arguments.plain)
    if isinstance(samples, RawSamples):
        clicks.embedding = samples.embedding(arguments.seed)
    return Run(clicks, samples, checkpoint)


def _train(arguments: argparse.Namespace, checkpoint: Path) -> None:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    ranks, rates = arguments.model == "next-item", []
    samples = _histories(arguments, device) if ranks else _samples(arguments, device)
    # A temporary checkpoint is resumed half-way, into a fresh model and optimizer, to show that it works.
    for epochs in [arguments.epochs] if arguments.checkpoint else [arguments.epochs // 2, arguments.epochs]:
        run = _start(arguments, samples, checkpoint)
        run.train(epochs)
        rates += run.rates
    if rates:
        print(f"{statistics.median(rates):,.0f} {'histories' if ranks else 'samples'} a second in the median step")
    print(run.report() if ranks else f"AUC {held_out_auc(run.model, run.samples):.3f}")
    if arguments.quantize:
        _quantize(run, arguments.quantize)


def _quantize(run: Run, format: str) -> None:
    trained = run.model.embedding
    assert isinstance(trained, opspack.EmbeddingDict)
    served = opspack.QuantizedTableBatchedEmbedding.from_float(trained, format)
    for label, embedding in ("fp32", trained), (format, served):
        run.model.embedding = embedding
        print(f"{label} tables: {embedding.weight.nbytes:,} bytes, {run.report()}")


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
