"""`quantize`, `Delta`, and checkpoints that say how they are used."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opspack
from opspack import Delta, Feature, QuantizedTableBatchedEmbedding, RowTracker, Table
from opspack.quantized import tracker as tracker_module

FORMATS = {"user": "int8", "item": "int4", "other.item": "fp16"}


class Model(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        features = {"user": "user", "seen": Feature("item", "mean", padding_idx=0)}
        self.named = opspack.EmbeddingDict([Table("user", 30, 8), Table("item", 20, 6)], features)
        self.other = opspack.TableBatchedEmbedding([Table("item", 10, 2)])
        self.head = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))
        self.to(device)

    def forward(self, ids):
        pooled = self.named({"user": ids[:, 0], "seen": ids % 20})
        more = self.other(ids[:, 1] % 10, torch.arange(len(ids) + 1, device=ids.device))
        return self.head(torch.cat([*pooled.values(), more], 1))


def train(model):
    optimizers = [opspack.optim.SGD(own.parameters(), lr=0.1) for own in (model.named, model.other)]
    model(torch.randint(30, (4, 3), device=model.named.weight.device)).square().sum().backward()
    for optimizer in *optimizers, torch.optim.SGD(model.head.parameters(), lr=0.01):
        optimizer.step()
        optimizer.zero_grad()


def assert_same(served, expected):
    torch.testing.assert_close(served.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


def assert_refused(served, delta, words):
    before = copy.deepcopy(served)
    with pytest.raises(ValueError, match=words):
        served.apply(delta)
    assert_same(served, before)


@pytest.fixture
def tracked():
    """A model that has trained since a copy was made, its tracker, and the copy."""
    tracker = RowTracker(model := Model())
    served = opspack.quantize(model, FORMATS)
    train(model)
    return model, tracker, served


def test_quantize_gives_a_copy_to_serve(device):
    model, ids = Model(device), torch.randint(30, (5, 3), device=device)
    model.again = model.named
    train(model)
    served = opspack.quantize(torch.compile(model), "fp32")
    assert type(served) is Model and served.again is served.named and model.training
    assert not any(own.requires_grad for own in served.parameters())
    torch.testing.assert_close(served(ids), model.eval()(ids))
    assert served.head[2].weight.data_ptr() != model.head[2].weight.data_ptr()
    mixed = opspack.quantize(model, FORMATS, device="cpu")
    assert (mixed.named.formats, mixed.other.formats) == ({"user": "int8", "item": "int4"}, {"item": "fp16"})
    torch.testing.assert_close(mixed(ids.cpu()), model(ids).cpu(), atol=0.1, rtol=0)
    assert opspack.quantize(model.other, "int8").formats == {"item": "int8"}


def test_quantize_never_copies_the_float_tables(monkeypatch):
    copied, original = [], nn.Parameter.__deepcopy__
    monkeypatch.setattr(nn.Parameter, "__deepcopy__", lambda self, memo: copied.append(self) or original(self, memo))
    opspack.quantize(model := Model(), "int8")
    assert set(map(id, copied)) == set(map(id, model.head.parameters()))


class Doubled(opspack.TableBatchedEmbedding):
    def forward(self, *batch):
        return 2 * super().forward(*batch)


@pytest.mark.parametrize(
    ("change", "formats", "words"),
    [
        (lambda model: None, {"user": "int8"}, "lacks the tables"),
        (lambda model: None, {**FORMATS, "users": "int8"}, r"unknown tables \['users'\]"),
        (lambda model: model.other.register_forward_hook(lambda *given: -given[2]), "int8", "other has a forward or"),
        (lambda model: setattr(model, "other", Doubled(model.other.tables)), "int8", "other has a forward or"),
        (lambda model: setattr(model.head, "tied", model.named.table("user")), "int8", "head.tied shares memory"),
        (lambda model: setattr(model, "tied", model.named.weight), "int8", "tied shares memory"),
    ],
)
def test_quantize_refuses(change, formats, words):
    change(model := Model())
    with pytest.raises(ValueError, match=words):
        opspack.quantize(model, formats)


@pytest.mark.parametrize(
    ("path", "name", "make", "words"),
    [
        ("", "forward", lambda own: torch.compile(own.forward), "forward is a function that refers to the trained"),
        ("head", "steps", lambda own: [lambda x: own[2](x)], "head.steps is a function that refers to the trained"),
        ("", "views", lambda own: {"a": [own.other.table("item")]}, "views shares memory with the tables of other"),
        ("other", "lookup", lambda own: own.matrix, "other has a lookup of its own"),
    ],
)
def test_quantize_refuses_what_a_copy_would_not_follow(path, name, make, words):
    part = (model := Model()).get_submodule(path)
    setattr(part, name, make(part))
    with pytest.raises(ValueError, match=words):
        opspack.quantize(model, FORMATS)


def test_quantize_takes_compiled_parts_and_methods_and_leaves_optimizers_out():
    model, ids = Model(), torch.randint(30, (4, 3))
    expected = opspack.quantize(model, FORMATS)(ids)
    model.optimizer, model.run = opspack.optim.Adam(model.named.parameters()), model.forward
    model.head = torch.compile(model.head, backend="eager")
    model.other.compile(backend="eager")
    served = opspack.quantize(model, FORMATS)
    train(model)
    assert served.optimizer is None and torch.equal(served.run(ids), expected)


def test_deltas_bring_a_copy_up_to_date(device, tmp_path):
    tracker = RowTracker(model := Model(device))
    served, on_cpu = opspack.quantize(model, FORMATS), opspack.quantize(model, FORMATS, device="cpu")
    for sequence, steps in enumerate([2, 0, 1], 1):
        for _ in range(steps):
            train(model)
        delta, expected = tracker.publish(FORMATS), opspack.quantize(model, FORMATS)
        delta.save(tmp_path / "delta")
        assert served.apply(delta) is served
        torch.compile(nn.Sequential(on_cpu)).apply(Delta.load(tmp_path / "delta"))
        assert_same(served, expected)
        assert_same(on_cpu, expected)
        assert delta.sequence == served.named.sequence == on_cpu.other.sequence == sequence
        assert sum(len(own.rows) for own in delta.modules["other"].tables.values()) <= 4 * steps
    assert [path.name for path in tmp_path.iterdir()] == ["delta"]


def test_a_gap_and_a_repeat_change_nothing(tracked):
    model, tracker, served = tracked
    first, _, second = tracker.publish(FORMATS), train(model), tracker.publish(FORMATS)
    assert_refused(served, second, "delta 2 follows 1, but the model is at 0")
    served.apply(first).apply(second)
    assert_refused(served, first, "delta 1 is a repeat: the model is at 2")
    assert_refused(served, second, "delta 2 is a repeat")


def test_other_models_and_formats_change_nothing(tracked):
    model, tracker, served = tracked
    assert_refused(served, RowTracker(copy.deepcopy(model)).publish(FORMATS), "another model")
    delta = tracker.publish(FORMATS | {"other.item": "bf16"})
    assert_refused(served, delta, "bf16 rows for table 'item', which is fp16")
    assert_refused(opspack.quantize(Model(), FORMATS), delta, "follows no tracker")
    assert_refused(model, delta, "follows no tracker")
    assert_refused(nn.Sequential(served, copy.deepcopy(served)), delta, "several copies")


def test_what_does_not_fit_changes_nothing(tracked):
    _, tracker, served = tracked
    delta = tracker.publish(FORMATS)
    assert_refused(served, dataclasses.replace(delta, dense={**delta.dense, "head.2.bias": torch.ones(2)}), "2.bias")
    assert_refused(nn.ModuleDict({"named": served.named, "other": served.other}), delta, "dense=False")
    delta.modules["other"].tables["item"].rows[-1] = 10
    assert_refused(served, delta, "do not fit table 'item'")


def test_dense_weights_are_optional(tracked):
    model, tracker, served = tracked
    head = copy.deepcopy(served.head)
    served.apply(tracker.publish(FORMATS, dense=False))
    assert_same(served.head, head)
    assert_same(served.named, opspack.quantize(model, FORMATS).named)


def test_a_failed_publish_loses_no_row(tracked, monkeypatch):
    model, tracker, served = tracked
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tracker_module.conversion, "dense_entries", lambda _: 1 / 0)
        tracker.publish(FORMATS)
    assert_same(served.apply(tracker.publish(FORMATS)), opspack.quantize(model, FORMATS))


@given(
    st.lists(st.tuples(st.sampled_from(["track", "train", "copy", "publish", "take"]), st.integers(0, 9)), min_size=9)
)
def test_a_delta_that_is_accepted_leaves_no_stale_row(events):
    model = opspack.TableBatchedEmbedding([Table("t", 10, 2)])
    optimizer = opspack.optim.SGD(model.parameters(), lr=1.0)
    copies, trackers = [opspack.quantize(model, "fp32")], [RowTracker(model)]
    for event, number in [("copy", 0), *events, ("publish", 0)]:
        tracker = trackers[number % len(trackers)]
        if event == "track":
            trackers.append(RowTracker(model))
        elif event == "train":
            model.lookup("t", torch.tensor([number])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        elif event == "copy":
            copies.append(opspack.quantize(model, "fp32"))
        elif event == "take":
            tracker.take()
        else:
            delta = tracker.publish("fp32")
            for served in copies:
                if served.sequence is not None and served.sequence >= delta.since:
                    assert torch.equal(served.apply(delta).dequantize("t"), model.table("t"))
                else:
                    assert_refused(served, delta, "follows")


def test_a_cut_or_damaged_file_is_refused(tracked, tmp_path):
    tracked[1].publish(FORMATS).save(path := tmp_path / "delta")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 97)]
    for data in b"", whole[:5], whole[:100], whole[:-1], whole + b"\0", *flipped:
        path.write_bytes(data)
        with pytest.raises(ValueError, match="cut short, damaged"):
            Delta.load(path)


def test_a_delta_is_in_safetensors(tracked, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (delta := tracked[1].publish(FORMATS)).save(tmp_path / "delta")
    tensors = safetensors.load_file(tmp_path / "delta")
    assert torch.equal(tensors["packed:named.user"], delta.modules["named"].tables["user"].packed)
    assert torch.equal(tensors["dense:head.2.weight"], tracked[0].head[2].weight)


def test_a_restarted_server_goes_on_from_its_checkpoint(tracked):
    model, tracker, served = tracked
    first, _, second = tracker.publish(FORMATS), train(model), tracker.publish(FORMATS)
    torch.save(served.apply(first).state_dict(), file := io.BytesIO())
    with torch.device("meta"):
        loaded = opspack.quantize(Model("meta"), FORMATS)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    for own in loaded, pickle.loads(pickle.dumps(served)):
        assert_refused(own, first, "repeat")
        assert_same(own.apply(second), opspack.quantize(model, FORMATS))
    served.named.load_state_dict({key: own for key, own in loaded.named.state_dict().items() if key != "usage"})
    assert served.named.sequence is None


TABLES = [Table("a", 9, 4), Table("b", 9, 4)]


def test_a_checkpoint_opens_with_no_other_arguments(device):
    trained = opspack.TableBatchedEmbedding(TABLES, [1, 0, 1], "mean", bounds="ignore", device=device)
    options = {"output_dtype": torch.float16, "row_alignment": 16}
    saved = QuantizedTableBatchedEmbedding.from_float(trained, {"a": "int4", "b": "bf16"}, **options)
    loaded = QuantizedTableBatchedEmbedding.from_state_dict(saved.state_dict())
    batch = torch.tensor([1, 2, 99, 4, 5], device=device), torch.tensor([0, 2, 4, 5], device=device)
    torch.testing.assert_close(loaded(*batch), saved(*batch), rtol=0, atol=0)
    assert torch.equal(loaded.weight, saved.weight)

    served = opspack.quantize(Model(device), "int8")
    with pytest.raises(ValueError, match=r"prefix='named\.'"):
        QuantizedTableBatchedEmbedding.from_state_dict(served.state_dict())
    named = QuantizedTableBatchedEmbedding.from_state_dict(served.state_dict(), "named.")
    torch.testing.assert_close(named({"seen": batch[1][None]}), served.named({"seen": batch[1][None]}))


@pytest.mark.parametrize(
    ("trained", "words"),
    [
        (lambda: opspack.TableBatchedEmbedding(TABLES, pooling="mean"), "pooling is 'mean', but this module has 'sum'"),
        (lambda: opspack.TableBatchedEmbedding(TABLES, [1, 0]), r"feature_table_map\[0\] is 'b'"),
        (lambda: opspack.TableBatchedEmbedding(TABLES[::-1]), r"feature_table_map\[0\] is 'b'"),
        (lambda: opspack.TableBatchedEmbedding(TABLES, [0, 1, 1]), r"feature_table_map is \['a', 'b', 'b'\]"),
        (lambda: opspack.EmbeddingDict(TABLES, {"a": "a", "b": "b"}), "gives features"),
    ],
)
def test_another_pooling_or_feature_map_is_refused(trained, words):
    module = QuantizedTableBatchedEmbedding(TABLES, "int8")
    with pytest.raises(RuntimeError, match=words):
        module.load_state_dict(opspack.quantize(trained(), "int8").state_dict())
    assert not module.weight.any()


def test_other_named_features_and_a_bad_record_are_refused():
    saved, module = (opspack.quantize(opspack.EmbeddingDict(TABLES, {"x": "a", "y": y}), "int8") for y in ("a", "b"))
    with pytest.raises(RuntimeError, match=r"features\[1\] is \('y', Feature\(table='a'"):
        module.load_state_dict(saved.state_dict())
    for record in torch.zeros(9, dtype=torch.uint8), torch.ones(2, 2), "usage", torch.empty(9, device="meta"):
        with pytest.raises(RuntimeError, match="usage cannot be read"):
            module.load_state_dict(module.state_dict() | {"usage": record})
