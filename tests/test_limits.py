"""Each stated limit is accepted, and one more is refused, from the shapes alone: no tensor here has memory."""

import pytest
import torch

import opspack
from opspack import DynamicTable, QuantizedTableBatchedEmbedding, Table, TableBatchedEmbedding

LOOKUPS = 2**31 - 2**16


def ints(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def floats(*shape):
    return torch.empty(shape, device="meta")


def trained(tables, features=None, **options):
    return TableBatchedEmbedding(tables, features, device="meta", **options)


def served(tables, features=None):
    return QuantizedTableBatchedEmbedding(tables, "int8", features, device="meta")


def embedding_limits(make):
    one = [Table("a", 1, 1)]
    return {
        "rows": (2**31 - 1, lambda n: make([Table("a", n, 1)]), "rows of table 'a' must be from 1 to"),
        "dim": (2**20, lambda n: make([Table("a", 1, n)]), "dim of table 'a' must be from 1 to"),
        "features": (2**16, lambda n: make(one, [0] * n), "features, over 65,536"),
        "sum of dims": (
            2**27,
            lambda n: make([*one, Table("b", 1, 2**20), Table("c", 1, n - 127 * 2**20 - 1)], [0, *[1] * 127, 2]),
            "dims add up to",
        ),
        "lookups": (LOOKUPS, lambda n: make(one)(ints(n), ints(2)), "indices, over the limit"),
        "bags": (LOOKUPS, lambda n: make(one)(ints(1), ints(n + 1)), "bags in offsets, over the limit"),
    }


def by_name(ids):
    return opspack.EmbeddingDict([Table("a", 1, 1)], {"a": "a"}, device="meta")(
        {"a": opspack.Jagged(ints(ids), ints(2))}
    )


def bucketize(world):
    return opspack.block_bucketize_sparse_features(ints(1), ints(1), False, False, ints(1), world)


def attend(*shape):
    return opspack.jagged_attention(*[floats(*shape)] * 3, ints(2))


def inplace_update(alignment):
    byte, one = ints(1, dtype=torch.uint8), ints(1)
    return opspack.emb_inplace_update(byte, byte.clone(), one, one, byte, ints(2), byte, one, one, one, alignment)


LIMITS = {
    **{f"training {name}": limit for name, limit in embedding_limits(trained).items()},
    **{f"quantized {name}": limit for name, limit in embedding_limits(served).items()},
    "cache_rows": (2**31 - 2, lambda n: trained([Table("a", 1, 1)], location="host", cache_rows=n), "cache_rows must"),
    "ids by name": (LOOKUPS, by_name, "ids, over the limit"),
    "dynamic rows": (2**31 - 1, lambda n: trained([DynamicTable("a", n, 1)]), "rows of table 'a' must be from 1 to"),
    "ttl": (2**35, lambda n: DynamicTable("a", 1, 1, ttl=n), "ttl of table 'a' must be from 1 to"),
    "min_count": (255, lambda n: DynamicTable("a", 1, 1, min_count=n), "min_count of table 'a' must be from 1 to"),
    "row_alignment": (2**20, inplace_update, "row_alignment is"),
    "jagged row": (2**30, lambda n: opspack.jagged_2d_to_dense(floats(1, n), ints(2), 1), "values has rows of"),
    "jagged levels": (5, lambda n: opspack.jagged_to_padded_dense(floats(1), [ints(2)] * n, [1] * n), "6 levels"),
    "side of a product": (2**22, lambda n: opspack.jagged_jagged_bmm(floats(1, n), floats(1, 1), ints(2)), "split the"),
    "area of a product": (
        2**15,
        lambda n: opspack.jagged_dense_bmm(floats(1, n), ints(2), floats(1, n, 2**15)),
        "their product at most",
    ),
    "attention rows": (10**9, lambda n: attend(n, 1, 1), "pass at most 1000000000 in all"),
    "attention heads": (2**14, lambda n: attend(1, n, 256), "pass at most 16384 in a call"),
    "attention width": (256, lambda n: attend(1, 1, n), "heads of width 257"),
    "int32 positions": (2**31, lambda n: opspack.offsets_range(ints(1, dtype=torch.int32), n), "pass int64 offsets"),
    "ranks": (2**20, bucketize, "my_size is"),
    "regrouped columns": (2**27, lambda n: opspack.permute_pooled_embs(floats(1, n), [0, n], [0]), "columns, over"),
}


@pytest.mark.parametrize(("limit", "call", "message"), LIMITS.values(), ids=LIMITS)
def test_limit(limit, call, message):
    call(limit)
    with pytest.raises(ValueError, match=message):
        call(limit + 1)


@pytest.mark.parametrize("make", [trained, served])
def test_too_many_tables(make):
    with pytest.raises(ValueError, match="65,537 features, over 65,536; use several modules"):
        make([Table(str(number), 1, 1) for number in range(2**16 + 1)])
