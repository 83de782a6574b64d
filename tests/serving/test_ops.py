"""Each family of ops, packaged from one example, against Python on other sizes and on bad data."""

import contextlib
import re

import pytest
import torch

import opspack
from opspack import DynamicTable, Feature, Jagged, Table
from tests.serving.loaded import Function, Loaded, Refused, export

TABLES = [Table("a", 50, 8), Table("b", 50, 12)]
FEATURES = {"one": "a", "bag": Feature("b", "mean", padding_idx=3), "list": Feature("a", "none")}


class Batch:
    def __init__(self, device, segments, longest):
        with torch.device(device):
            self.lengths = torch.randint(longest + 1, (segments,))
            self.offsets = torch.cat([torch.zeros(1, dtype=torch.int64), self.lengths.cumsum(0)])
        self.device, self.segments, self.total = device, segments, int(self.offsets[-1])
        self.ids, self.one = self.below(50, self.total), self.below(50, segments)
        self.bags = self.ids, torch.cat([self.offsets, self.offsets[-1:].expand(segments)])

    def below(self, limit, count):
        return torch.randint(limit, (count,), device=self.device)

    def rows(self, *shape, dtype=torch.float32):
        return torch.randn(self.total, *shape, device=self.device).to(dtype)

    def dense(self, *shape):
        return torch.randn(self.segments, *shape, device=self.device)


def float_tables(device, **options):
    return opspack.TableBatchedEmbedding(TABLES, device=device, **options)


def dynamic_tables(device):
    module = opspack.EmbeddingDict([DynamicTable("a", 40, 8), TABLES[1]], FEATURES, device=device)
    module({"one": torch.arange(30, device=device)})["one"].sum().backward()
    opspack.optim.SGD(module.parameters(), lr=0.1).step()
    return module.eval()


def by_name(module, ids, offsets, one):
    with torch.no_grad():  # Export makes an inner graph of this.
        return module({"one": one, "bag": Jagged(ids, offsets), "list": Jagged(ids, offsets)}), module.matrix("b")


def in_place(function):
    return lambda target, *rest: function(target.clone(), *rest)


def attend(qkv, offsets, targets):
    plain = opspack.jagged_attention(*qkv.unbind(1), offsets, window=40)
    return plain, opspack.jagged_attention(*qkv.unbind(1), offsets, activation="silu", divisor=9, num_targets=targets)


def select_flat(flat, ids):
    both, counts = torch.cat([ids, ids.flip(0)]), [ids.shape[0]] * 2
    return [
        opspack.batch_index_select_dim0(flat, both, counts, [50, 50], [6, 12], True),
        opspack.batch_index_select_dim0(flat, both, counts, [60, 90], [6, 6]),
    ]


def on_rows(*shape):
    return lambda batch: (batch.rows(*shape), batch.offsets)


def on_names(batch):
    return batch.ids, batch.offsets, batch.one


# The function, its arguments for a batch, and what builds the module that it takes first, if any.
CASES = {
    "float": (lambda emb, *bags: emb(*bags), lambda b: (*b.bags, b.rows()), float_tables),
    "quantized": (
        lambda emb, *bags: emb(*bags),
        lambda b: tuple(own.int() for own in b.bags),
        lambda device: opspack.quantize(float_tables(device, pooling="mean"), {"a": "int8", "b": "int4"}),
    ),
    "dict": (by_name, on_names, lambda device: opspack.EmbeddingDict(TABLES, FEATURES, device=device)),
    "dynamic": (by_name, on_names, dynamic_tables),
    "quantized dynamic": (by_name, on_names, lambda device: opspack.quantize(dynamic_tables(device), "int8")),
    "dot": (
        lambda emb, queries, ids: emb.dot("a", queries + emb.lookup("a", ids[:, 0]), ids),
        lambda b: (b.dense(8), b.below(50, 3 * b.segments).view(b.segments, 3)),
        float_tables,
    ),
    "cumsum": (opspack.asynchronous_complete_cumsum, lambda b: (b.lengths,)),
    "range": (lambda x, offsets: opspack.offsets_range(offsets[:-1], x.shape[0]), on_rows()),
    "pad": (lambda x, offsets: opspack.jagged_to_padded_dense(x, offsets, 5, -1.5), on_rows(6)),
    "pad to a size": (lambda x, offsets: opspack.jagged_1d_to_dense(x, offsets, offsets.shape[0]), on_rows()),
    "unpad": (opspack.dense_to_jagged, lambda b: (b.dense(4, 8), b.offsets)),
    "multiply": (opspack.jagged_dense_elementwise_mul, lambda b: (b.rows(8), b.offsets, b.dense(4, 8))),
    "reduce": (lambda *given: [opspack.jagged_reduce(*given, way) for way in ("mean", "max")], on_rows(8)),
    "softmax": (opspack.jagged_softmax, on_rows(4)),
    "select": (opspack.jagged_index_select, lambda b: (b.rows(4), b.lengths, b.one % max(b.segments, 1))),
    "group select": (
        lambda x, y, ids: opspack.group_index_select_dim0([x, y], [ids, ids.int()]),
        lambda b: (b.ids.new_ones(50, 6).cumsum(0).float(), b.ids.new_ones(50).cumsum(0), b.ids),
    ),
    "batch select": (select_flat, lambda b: (b.ids.new_ones(900).cumsum(0).float(), b.ids)),
    "mask": (opspack.masked_select_jagged_1d, lambda b: (b.ids, b.lengths, b.rows() > 0)),
    "concat": (lambda x, offsets: opspack.jagged_concat(x, offsets, -x, offsets), on_rows(4)),
    "dense product": (opspack.jagged_dense_bmm, lambda b: (b.rows(16), b.offsets, b.dense(16, 8))),
    "jagged product": (opspack.jagged_jagged_bmm, lambda b: (b.rows(16), b.rows(8), b.offsets)),
    "attention": (attend, lambda b: (b.rows(3, 2, 16, dtype=torch.bfloat16), b.offsets, b.lengths // 2)),
    "permute": (
        lambda permute, lengths, ids: opspack.permute_1D_sparse_data(permute, lengths, ids, None, ids.shape[0])[:2],
        lambda b: (torch.randperm(b.segments, device=b.device), b.lengths, b.ids),
    ),
    "put": (opspack.masked_index_put, lambda b: (b.dense(6).new_ones(50, 6), b.ids - 1, b.rows(6))),
    "select in place": (
        in_place(opspack.masked_index_select_),
        lambda b: (b.rows(6), b.ids - 1, b.ids.new_ones(50, 6).cumsum(0).float()),
    ),
}


def build(case, device):
    function, arguments, *builders = CASES[case]
    return Function(function, *(builder(device) for builder in builders)), arguments


def outcome(run, arguments):
    """The result, or the words of the error."""
    try:
        with torch.no_grad():
            result = run(arguments)
        return opspack.check() or result
    except (Refused, IndexError, ValueError) as error:
        with contextlib.suppress(IndexError, ValueError):
            opspack.check()
        return str(error).partition(" (Reported by an earlier call")[0]


@pytest.mark.parametrize("case", CASES)
def test_one_example_serves_all_sizes(case, device, tmp_path):
    model, arguments = build(case, device)
    with Loaded(export(model, arguments(Batch(device, 7, 9))), tmp_path / "package") as served:
        for size in (7, 9), (1, 40), (3, 0), (2, 5000), (3000, 2), (0, 0), (70, 70):
            given = arguments(Batch(device, *size))
            with torch.no_grad():
                torch.testing.assert_close(served(given), model(given), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["float", "quantized", "dict", "pad", "reduce", "select", "attention", "put"])
def test_bad_data_gets_the_words_of_python(case, device, tmp_path):
    model, arguments = build(case, device)
    good, errors = arguments(Batch(device, 7, 9)), 0
    with Loaded(export(model, good), tmp_path / "package") as served:
        for number in (number for number, own in enumerate(good) if not own.is_floating_point()):
            bad = [own.clone() for own in good]
            bad[number][-1] = 1000
            expected = outcome(model, tuple(bad))
            if isinstance(expected, str):
                errors += 1
                names = r"'\w+'" if device == "cuda" else "^$"  # Either of two features may report first there.
                assert re.sub(names, "", outcome(served, tuple(bad))) == re.sub(names, "", expected)
            torch.testing.assert_close(served(good), outcome(model, good), rtol=0, atol=0)
    assert errors
