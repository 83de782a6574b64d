"""Rows that a tracker packed are refused by a table of another format, although their sizes agree."""

import copy
import io

import pytest
import torch

from opspack import QuantizedTableBatchedEmbedding, RowTracker, Table, TableBatchedEmbedding


def stored(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert type(loaded) is torch.Tensor
    return loaded


def changes(format, dim, device):
    module = TableBatchedEmbedding([Table("a", 3, dim)], device=device)
    tracker = RowTracker(module)
    module.reset_parameters()
    return module, *tracker.take(format)["a"]


@pytest.mark.parametrize("send", [lambda x: x, lambda x: stored(x.cpu()), copy.deepcopy, lambda x: x.to("cpu").clone()])
@pytest.mark.parametrize(
    ("packed_as", "other", "dim"), [("fp16", "bf16", 8), ("int8", "fp16", 4), ("int8", "int4", 12)]
)
def test_another_format_is_refused(device, send, packed_as, other, dim):
    module, rows, packed = changes(packed_as, dim, device)
    wrong, right = (QuantizedTableBatchedEmbedding(module.tables, f, device=device) for f in (other, packed_as))
    message = f"packed holds {packed_as} rows of dim {dim}, but table 'a' has {other}"
    with pytest.raises(ValueError, match=message):
        wrong.update_packed_rows("a", rows, send(packed))
    with pytest.raises(ValueError, match=message):
        wrong.load_packed("a", send(packed))
    assert not wrong.weight.any()
    right.update_packed_rows("a", rows, send(packed))
    assert torch.equal(right.weight, QuantizedTableBatchedEmbedding.from_float(module, packed_as).weight)


@pytest.mark.parametrize("send", [lambda x: x, stored])
def test_compiled(device, send):
    module, rows, packed = changes("fp16", 8, device)
    served = QuantizedTableBatchedEmbedding(module.tables, "fp16", device=device)
    update = torch.compile(lambda x: served.update_packed_rows("a", rows, x), fullgraph=True, backend="aot_eager")
    update(send(packed))
    assert torch.equal(torch.compile(lambda x: x.to("cpu"), fullgraph=True, backend="eager")(packed), packed.cpu())
    assert torch.equal(served.dequantize("a"), module.table("a").half().float())
    with pytest.raises(ValueError, match="packed holds bf16"):
        torch.compile(served.update_packed_rows, backend="aot_eager")("a", rows, send(changes("bf16", 8, device)[2]))
