"""A served copy of dynamic tables looks up what the trained module does in evaluation."""

import copy
import pickle

import pytest
import torch

import opspack
from opspack import DynamicTable, EmbeddingDict, QuantizedTableBatchedEmbedding, RowTracker
from opspack.runtime.plans import recorder
from tests.dynamic import plain, twins
from tests.dynamic.test_lookup import FEATURES, by_name
from tests.dynamic.test_training import batches, churning, train

IDS = torch.tensor([*map(plain.raw, range(80)), -1])


def assert_serves(served, module):
    ids = IDS.to(module.weight.device)
    with torch.no_grad():
        expected = copy.deepcopy(module).eval().lookup("t", ids)
    assert expected.any() and torch.equal(served.lookup("t", ids.to(served.weight.device)).to(ids.device), expected)
    torch.testing.assert_close(served.entries("t"), module.entries("t"), check_device=False)


def test_from_float_reads_raw_ids(backend):
    module, optimizer = churning(backend)
    train(
        module, optimizer, [*batches(backend, 20), *[(IDS[:3].to(backend), torch.tensor([0, 3], device=backend))] * 5]
    )
    assert module.id_stats("t")["rows"] < len(plain.owners(module, "t"))  # Some have expired.
    served = QuantizedTableBatchedEmbedding.from_float(module, "fp32")
    assert_serves(served, module)
    for batch in batches(backend, 20):
        torch.testing.assert_close(served(*batch), module.eval()(*batch))
    assert not recorder.oversights


def test_features_by_name_in_int8(device):
    module = twins.build(twins.tables(4, 4, 8), FEATURES, kind=EmbeddingDict, device=device)[0]
    sum(output.sum() for output in module(by_name(device)[0]).values()).backward()
    opspack.optim.SGD(module.parameters(), 0.01).step()
    served, batch = opspack.quantize(module, "int8"), by_name(device)[0]
    for own in served, torch.compile(served, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(own(batch), module.eval()(batch), rtol=0, atol=0.03)
    with pytest.raises(IndexError, match="is no row of table 't1'"):
        served({"plain": batch["row"]})
        opspack.check()


def test_a_lookup_is_one_op(device):
    module, optimizer = churning(device)
    train(module, optimizer, steps := list(batches(device, 8)))
    served = opspack.quantize(module, "fp32")
    program = torch.export.export(served, steps[-1][:2])
    assert [str(node.target) for node in program.graph.nodes if node.op == "call_function"] == [
        "opspack.quantized_lookup.default"
    ]
    assert torch.equal(program.module()(*steps[-1][:2]), served(*steps[-1][:2]))


@pytest.mark.parametrize("formats", [None, "fp32"])
def test_a_tracker_gives_new_changed_and_removed_ids(backend, formats):
    module, optimizer = churning(backend)
    tracker, served, store = RowTracker(module), opspack.quantize(module, "fp32"), {}
    steps, removals = list(batches(backend, 36)), 0
    for start in range(0, len(steps), 4):
        train(module, optimizer, steps[start : start + 4])
        rows, values, ids, removed = tracker.take(formats)["t"]
        (served.update_packed_rows if formats else served.update_rows)("t", rows, values, ids)
        assert_serves(served, module)
        for id_ in removed.tolist():
            del store[id_]
        store |= {id_: row for id_, row in zip(ids.tolist(), values, strict=True) if id_ != -1}
        assert sorted(store) == module.entries("t")[0].tolist()
        removals += len(removed)
    assert removals > 10 and tracker.take() == {}
    assert not recorder.oversights


def test_deltas_reach_a_copy_that_was_made_between_two(device, tmp_path):
    module, optimizer = churning(device)
    tracker, steps, copies = RowTracker(module), list(batches(device, 48)), []
    for start in range(0, len(steps), 12):
        train(module, optimizer, steps[start : start + 3])
        copies.append(opspack.quantize(module, "fp32", device="cpu"))
        train(module, optimizer, steps[start + 3 : start + 12])
        tracker.publish("fp32").save(tmp_path / "delta")
        for served in copies:
            assert_serves(served.apply(opspack.Delta.load(tmp_path / "delta")), module)


def test_a_served_copy_is_saved_and_moved(device):
    module, optimizer = churning(device)
    train(module, optimizer, batches(device, 12))
    served = opspack.quantize(module, "fp32")
    saved = served.state_dict()
    empty = QuantizedTableBatchedEmbedding(module.tables, "fp32", device="meta").to_empty(device=device)
    assert not empty.lookup("t", IDS.to(device)).any() and len(empty.entries("t")[0]) == 0
    empty.load_state_dict(saved)
    for own in empty, QuantizedTableBatchedEmbedding.from_state_dict(saved), pickle.loads(pickle.dumps(served)).cpu():
        assert_serves(own, module)
    with pytest.raises(RuntimeError, match="together, or neither"):
        empty.load_state_dict({key: value for key, value in saved.items() if "map" not in key}, strict=False)
    with pytest.raises(RuntimeError, match="load it into a DynamicTable"):
        QuantizedTableBatchedEmbedding([opspack.Table("t", 16, 4)], "fp32").load_state_dict(saved, strict=False)


def test_an_update_that_would_confuse_ids_is_refused(device):
    served = QuantizedTableBatchedEmbedding([DynamicTable("t", 4, 2), opspack.Table("u", 4, 2)], "fp32", device=device)
    rows, values = torch.tensor([0, 1]), torch.ones(2, 2)
    served.update_rows("t", rows, values, torch.tensor([50, 60]))
    for name, own_rows, ids, error, words in [
        ("t", rows, None, ValueError, "give the id that owns each row"),
        ("u", rows, rows, ValueError, "leave ids out"),
        ("t", rows + 3, rows, IndexError, "use numbers from 0 to 3"),
        ("t", rows * 0, rows, ValueError, "a row two ids"),
        ("t", rows, rows * 0, ValueError, "two rows"),
        ("t", rows + 2, torch.tensor([50, 70]), ValueError, "two rows"),
    ]:
        with pytest.raises(error, match=words):
            served.update_rows(name, own_rows, 2 * values, ids)
    with pytest.raises(ValueError, match="values must have shape"):
        served.update_rows("t", rows, values[:1], rows)
    torch.testing.assert_close(served.entries("t"), (torch.tensor([50, 60]), values), check_device=False)
    served.update_rows("t", rows, values * torch.tensor([[2], [3]]), torch.tensor([60, 50]))
    assert served.lookup("t", torch.tensor([50, 60], device=device))[:, 0].tolist() == [3, 2]
    arguments = served.weight, rows.to(device), values.to(device), rows.to(device), served._spec, 0, False
    torch.library.opcheck(
        torch.ops.opspack.quantized_write_ids_, arguments, test_utils=("test_schema", "test_faketensor")
    )
