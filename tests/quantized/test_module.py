"""Conversion from float, checkpoints, and the habits of modules."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from opspack import Table
from opspack.quantized import QuantizedTableBatchedEmbedding, codec
from tests.quantized import plain
from tests.tbe import plain as tbe

SHAPES = [(50, 24, "int8"), (9, 7, "int4")]
ROWS = [50, 9]


def test_from_float(device, monkeypatch):
    dtype = torch.float16
    monkeypatch.setattr(codec, "_CHUNK_ELEMENTS", 100)
    features, formats = [5, 4, 3, 2, 1, 0, 2], {f"t{i}": format for i, format in enumerate(plain.FORMATS)}
    trained = tbe.build(
        [(31, 7 + i) for i in range(6)], device, dtype=dtype, feature_table_map=features, pooling="mean"
    )
    module = QuantizedTableBatchedEmbedding.from_float(trained, formats)
    assert (module.formats, module.output_dtype, list(module.tables)) == (formats, dtype, list(trained.tables))
    for table in module.tables:
        expected = plain.pack(trained.table(table.name), formats[table.name])
        assert torch.equal(module.table(table.name).cpu(), F.pad(expected, (0, -expected.shape[1] % 4)))
        values = plain.unpack(expected, formats[table.name], table.dim).float()
        module.dequantize(table.name).zero_()  # It is a copy.
        assert torch.equal(module.dequantize(table.name).cpu(), values)
    module.float()
    plain.check_lookup(module, *tbe.draw([31] * 7, 4, 5, device), features=features, pooling="mean")


def test_from_float_makes_no_full_size_copy(monkeypatch):
    monkeypatch.setattr(codec, "_CHUNK_ELEMENTS", 1000)
    trained, sizes = tbe.build([(2000, 16), (2000, 16)]), {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes[result.untyped_storage().data_ptr()] = result.untyped_storage().nbytes()
            return result

    with Watch():
        module = QuantizedTableBatchedEmbedding.from_float(trained, {"t0": "int8", "t1": "fp16"})
    del sizes[trained.weight.data_ptr()], sizes[module.weight.data_ptr()]
    assert 0 < max(sizes.values()) <= 4000


@pytest.mark.gpu
def test_from_float_across_devices():
    trained = tbe.build([(50, 24), (9, 7)], "cuda")
    served = QuantizedTableBatchedEmbedding.from_float(trained, "int4", device="cpu")
    back = QuantizedTableBatchedEmbedding.from_float(trained.cpu(), "int4", device="cuda")
    assert served.weight.is_cpu and back.weight.is_cuda and torch.equal(served.weight, back.weight.cpu())


def test_row_alignment(backend):
    shapes = [*SHAPES, (5, 3, "fp16")]
    module, tight = plain.build(shapes, backend, row_alignment=16), plain.build(shapes, backend)
    assert [module.table(table.name).shape[1] for table in module.tables] == [32, 16, 16]
    module.update_rows("t1", torch.tensor([8, 2]), torch.randn(2, 7))
    plain.check_lookup(module, *tbe.draw([*ROWS, 5], 4, 5, backend))
    tight.load_state_dict(module.state_dict())
    assert plain.same(map(tight.dequantize, tight.formats), map(module.dequantize, tight.formats))


def test_new_tables_are_zeros():
    module = QuantizedTableBatchedEmbedding([Table("t0", 50, 24), Table("t1", 9, 7)], {"t0": "int8", "t1": "int4"})
    assert not module(*tbe.draw(ROWS, 3, 4)).any()
    assert "t1: 9 x 7 int4" in repr(module)


def test_state_dict_loads_by_name(device):
    names = {"type": "int8", "items": "int4", "weight": "fp16", "größe": "int2", "format": "bf16"}
    tables = [Table(name, 5, 7) for name in names]
    saved = QuantizedTableBatchedEmbedding.from_float(tbe.TableBatchedEmbedding(tables, device=device), names)
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(saved).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(state)[:2] == ["0.tables.type.weight", "0.tables.type.format"]
    assert state["0.tables.items.format"].tolist() == [1, 3, 7]
    for start in device, "meta":
        loaded = QuantizedTableBatchedEmbedding(tables[::-1], names, [4, 3, 2, 1, 0], device=start)
        torch.nn.Sequential(loaded).load_state_dict(state, assign=start == "meta")
        assert plain.same(map(loaded.table, names), map(saved.table, names))


def test_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    saved, loaded = plain.build(SHAPES), plain.build(SHAPES)
    safetensors.save_file(saved.state_dict(), tmp_path / "tables")
    loaded.load_state_dict(safetensors.load_file(tmp_path / "tables"))
    assert torch.equal(loaded.weight, saved.weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, loaded = (torch.nn.Sequential(plain.build(SHAPES)) for _ in range(2))
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = get_model_state_dict(loaded)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(loaded, state)
    assert torch.equal(loaded[0].weight, saved[0].weight)


@pytest.mark.parametrize(
    ("other", "edit", "words"),
    [
        ((9, 4, "int8"), {}, "says int8 with dim 4, but this table is int4 with dim 7"),
        ((9, 8, "int4"), {}, "says int4 with dim 8, but this table is int4 with dim 7"),
        ((8, 7, "int4"), {}, r"must be torch.uint8 \[9, 8\] for int4 rows of dim 7, got torch.uint8 \[8, 8\]"),
        ((9, 7, "int4"), {"format": torch.tensor([2, 3, 7])}, "format version 2.*upgrade opspack"),
        ((9, 7, "int4"), {"format": "int4"}, "is not a format record"),
        ((9, 7, "int4"), {"format": None}, "load bare rows with load_packed"),
        ((9, 7, "int4"), {"format": None, "weight": torch.ones(9, 7)}, "quantize float tables with from_float"),
    ],
)
def test_another_format_or_shape_is_refused_whole(other, edit, words):
    state = plain.build([SHAPES[0], other]).state_dict() | {f"tables.t1.{key}": value for key, value in edit.items()}
    module = plain.build(SHAPES)
    before = module.weight.clone()
    with pytest.raises(RuntimeError, match=words):
        module.load_state_dict({key: value for key, value in state.items() if value is not None}, strict=False)
    assert torch.equal(module.weight, before)


def test_missing_and_unexpected_tables():
    result = plain.build(SHAPES).load_state_dict(plain.build(SHAPES[:1]).state_dict() | {"x": 1}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["tables.t1.weight", "tables.t1.format"], ["x"])


def test_module_habits(device):
    module, batch = plain.build(SHAPES), tbe.draw(ROWS, 3, 4, device)
    empty = copy.deepcopy(module).to("meta").to_empty(device=device)
    empty.load_state_dict(module.state_dict())
    expected = copy.deepcopy(module).to(device)(*batch)
    for twin in pickle.loads(pickle.dumps(module)).to(device), empty, module.share_memory().to(device):
        assert torch.equal(twin(*batch), expected)
    with torch.inference_mode(), torch.autocast(device):
        assert torch.equal(empty(*batch), expected)
    assert torch.equal(empty.half()(*batch), expected.half())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: QuantizedTableBatchedEmbedding(t, "int3"), ValueError, "table 'a' the format 'int3'; use one of"),
        (lambda t: QuantizedTableBatchedEmbedding(t, {"b": "int8"}), ValueError, r"lacks the tables \['a'\].*\['b'\]"),
        (lambda t: QuantizedTableBatchedEmbedding(t, "int8", output_dtype=torch.int8), TypeError, "output_dtype"),
        (lambda t: QuantizedTableBatchedEmbedding(t, "int8", row_alignment=1), ValueError, "row_alignment is 1"),
        (lambda t: QuantizedTableBatchedEmbedding(t, "int8", pooling="max"), ValueError, "pooling must be"),
        (
            lambda t: QuantizedTableBatchedEmbedding.from_float(torch.nn.Embedding(2, 2), "int8"),
            TypeError,
            "Embedding;",
        ),
        (
            lambda t: QuantizedTableBatchedEmbedding(t, "int8").load_packed("a", torch.ones(3, 17, dtype=torch.uint8)),
            ValueError,
            r"packed must be torch.uint8 \[3, 12\]",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call([Table("a", 3, 8)])


def test_float_rows_are_not_taken_for_padded_codes():
    module, rows = (
        QuantizedTableBatchedEmbedding([Table("a", 3, 64)], "int8"),
        torch.ones(3, 64).half().view(torch.uint8),
    )
    with pytest.raises(ValueError, match=r"must be torch.uint8 \[3, 68\]"):
        module.load_packed("a", rows)
    with pytest.raises(ValueError, match="rows of 128 bytes"):
        module.update_packed_rows("a", torch.arange(3), rows)


def test_loads_another_alignment_and_its_own_swapped_tables():
    trained = torch.compile(tbe.build([(5, 64), (5, 64)]))
    wide = QuantizedTableBatchedEmbedding.from_float(trained, "int8", row_alignment=128)
    with torch.inference_mode():
        module = QuantizedTableBatchedEmbedding(wide.tables, "int8")
    module.load_state_dict(wide.state_dict())
    swapped = {"tables.t0.weight": module.table("t1"), "tables.t1.weight": module.table("t0")}
    module.load_state_dict(module.state_dict() | swapped)
    assert torch.equal(module.dequantize("t0"), wide.dequantize("t1"))
    assert torch.equal(module.dequantize("t1"), wide.dequantize("t0"))
