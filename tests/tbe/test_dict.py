"""`EmbeddingDict`: its input forms, its values and gradients, and its errors."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opspack
from opspack import EmbeddingDict, Feature, Jagged, Table
from opspack.runtime.plans import recorder
from tests.tbe import by_name, plain


class Keyed:
    """What the module uses of TorchRec's `KeyedJaggedTensor`."""

    def __init__(self, keys, values, offsets, weights=None, variable=False):
        edges = offsets[:: (len(offsets) - 1) // len(keys)].tolist()
        self.keys, self.values, self.offsets = lambda: keys, lambda: values, lambda: offsets
        self.weights_or_none, self.offset_per_key = lambda: weights, lambda: edges
        self.variable_stride_per_key = lambda: variable


@pytest.mark.parametrize("form", by_name.FORMS)
def test_each_form_with_each_pooling(backend, form):
    module = by_name.build(backend)
    assert "lookups" in repr(by_name.check(module, by_name.draw(module, 6, [form])))


@given(st.data())
def test_any_features_in_any_forms(data):
    module = by_name.build()
    names = data.draw(st.lists(st.sampled_from(list(module.features)), min_size=1, unique=True))
    size, longest = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9))
    forms = data.draw(st.lists(st.sampled_from(by_name.FORMS), min_size=len(names), max_size=len(names)))
    drawn = zip(names, forms, strict=True)
    by_name.check(module, {name: by_name.draw_feature(module, name, form, size, longest) for name, form in drawn})


def test_more_features_than_one_launch_takes(backend):
    features = {f"f{i}": Feature("user", ("sum", "mean", "none")[i % 3], padding_idx=i % 30) for i in range(105)}
    module = by_name.build(backend, features=features)
    by_name.check(module, by_name.draw(module, 3))


def test_a_large_batch(device):
    module = by_name.build(device, [Table("user", 30_000, 8), Table("item", 5000, 12), Table("tag", 3000, 8)])
    by_name.check(module, by_name.draw(module, 5000, longest=9))


@pytest.mark.parametrize(("size", "longest"), [(0, 3), (4, 0)])
def test_empty_batches_and_bags(backend, size, longest):
    module = by_name.build(backend)
    outputs = module(by_name.draw(module, size, by_name.FORMS[1:4], longest))
    assert outputs["clicks"].shape == (size, 12)
    assert not any(output.any() for output in outputs.values())
    sum(output.sum() for output in outputs.values()).backward()
    assert not module.weight.grad.to_dense().any()
    assert module({}) == {}


def test_strides_and_integer_widths(backend):
    module = by_name.build(backend)
    columns = torch.randint(5, (6, 9), device=backend)
    values, offsets, weights = by_name.draw_feature(module, "bought", "weighted", 6)
    spaced = [own.repeat_interleave(2)[::2] for own in (values.int(), offsets, weights.double())]
    batch = {"user": columns[:, 3], "clicks": columns.int()[:, ::2], "bought": Jagged(*spaced)}
    batch |= {"tags": Jagged(values.clamp(max=4), offsets.int()), "recent": columns.view(9, 6).t()}
    by_name.check(module, {**batch, "friends": columns[0, :1].expand(6)})


def test_minus_one_is_padding_that_a_mean_leaves_out(backend):
    module, ids = by_name.build(backend), torch.tensor([[3, -1, 4], [-1, -1, -1]], device=backend)
    outputs, table = module({"tags": ids, "topics": ids}), module.table("tag")
    torch.testing.assert_close(outputs["tags"], torch.stack([table[3:].mean(0), table[0] * 0]))
    torch.testing.assert_close(outputs["topics"], table[ids] * (ids >= 0)[..., None])


def test_padding_rows_start_as_zeros():
    module = EmbeddingDict(by_name.TABLES, by_name.FEATURES)
    zeros = {table.name: (module.table(table.name) == 0).all(1).nonzero()[:, 0].tolist() for table in module.tables}
    assert zeros == {"user": [], "item": [0, 10], "tag": [2]}


def test_a_nested_input_gives_a_nested_output_of_its_structure():
    module = by_name.build()
    ids = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([3])], layout=torch.jagged)
    output = module({"friends": ids})["friends"]
    assert output.shape[:2] == ids.shape == module.lookup("user", ids).shape[:2]
    assert output.to_padded_tensor(0).shape == (2, 2, 8)


def test_outputs_may_be_changed_in_place_or_left_unused():
    module = by_name.build()
    ids = torch.tensor([1, 2])
    outputs = module({"user": ids, "tags": ids, "bought": ids})
    squares = outputs["tags"].square()
    outputs["user"].mul_(3)
    (outputs["user"].sum() + squares.sum()).backward()
    user, item, tag = plain.dense_grads(module)
    assert (user[1:3] == 3).all() and not item.any()
    torch.testing.assert_close(tag[1:3], 2 * module.table("tag")[1:3])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_keyed_batch(backend, weighted):
    module, keys = by_name.build(backend), ["clicks", "elsewhere", "recent", "user", "topics", "tags"]
    values, offsets = plain.draw([5] * len(keys), 4, 5, backend)
    weights = torch.randn(len(values), device=backend, requires_grad=True) if weighted else None
    batch = {}
    for number, key in enumerate(keys):
        own = offsets[4 * number : 4 * number + 5]
        used = slice(int(own[0]), int(own[-1]))
        batch[key] = values[used] if key in ("recent", "topics") else Jagged(values, own, weights)
    by_name.check(module, batch, lambda _: module(Keyed(keys, values, offsets, weights)))


def test_batches_of_any_size_share_plans():
    module, counts = by_name.build(), []
    for size in range(3, 9):
        module(by_name.draw(module, size))
        module(Keyed(["tags", "user"], *plain.draw([5, 5], size, 4)))
        counts.append(recorder.recorded["opspack.tbe.pack.pack"])
    assert counts[1] == counts[-1] > 0 and "opspack.tbe.pack.pack" not in recorder.oversights


IDS, OFFSETS = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 1, 3])


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"usr": IDS}, KeyError, "no feature named 'usr'.*'user'"),
        ({"user": IDS, "tags": IDS[:2]}, ValueError, "'tags' has 2 samples but 'user' has 3"),
        ({"user": IDS, "recent": IDS[:2]}, ValueError, "'recent' has 2 samples but 'user' has 3"),
        ({"user": IDS, "tags": Jagged(IDS, OFFSETS[:-1])}, ValueError, "2 samples.*the end of the last"),
        ({"user": IDS, "topics": Jagged(IDS, OFFSETS[:-1])}, ValueError, "2 samples.*the end of the last"),
        ({"tags": Jagged(IDS, OFFSETS[:0])}, ValueError, "offsets of 'tags' are empty"),
        ({"tags": Jagged(IDS, OFFSETS, torch.ones(2))}, ValueError, r"weights of 'tags' must have shape \[3\]"),
        ({"topics": Jagged(IDS, OFFSETS, torch.ones(3))}, ValueError, "'topics' has weights"),
        ({"tags": Jagged(IDS[None], OFFSETS)}, ValueError, "ids of 'tags' must have shape"),
        ({"tags": Jagged([1, 2, 3], OFFSETS)}, TypeError, "of 'tags' must be tensors"),
        ({"tags": (IDS, OFFSETS)}, TypeError, "'tags' must be .*opspack.Jagged.*got tuple"),
        ({"user": IDS.float()}, TypeError, "ids of 'user' must be torch.int32 or torch.int64"),
        ({"user": IDS[0]}, ValueError, r"ids of 'user' must have shape \[batch\]"),
        ({"user": IDS.view(1, 1, 3)}, ValueError, r"ids of 'user' must have shape \[batch\]"),
        ({"user": IDS.to("meta")}, ValueError, "'user' are on meta but the tables are on cpu"),
        ({"user": IDS, "tags": IDS.to("meta")}, ValueError, "'tags' is on meta but the tables are on cpu"),
        (IDS, TypeError, "batch must be a dict"),
        (Keyed(["other"], IDS, OFFSETS), KeyError, "no feature named 'other'"),
        (Keyed(["user"], IDS, OFFSETS, variable=True), NotImplementedError, "differ in batch size"),
        (Keyed(["user", "tags"], IDS, OFFSETS), ValueError, "3 bags for 2 keys"),
    ],
)
def test_bad_batches(batch, error, message):
    with pytest.raises(error, match=message):
        by_name.build()(batch)


@pytest.mark.parametrize("name", ["tags", "topics"])
@pytest.mark.parametrize(
    ("ids", "offsets", "error", "message"),
    [
        ([9, 1, 5], [1, 2, 3], IndexError, "id 5, at flat position 2 of '{}', is no row of table 'tag'"),
        ([1, 2**32 + 2, 1], [0, 1, 3], IndexError, "id 4294967298, at flat position 1 of '{}'"),
        ([1, 1, 1], [0, 3, 2], ValueError, r"feature '{}': offsets\[2\] = 2 is less"),
        ([1, 1, 1], [0, 1, 4], ValueError, r"feature '{}': offsets\[2\] = 4 is outside"),
        ([1, 1, 1], [-1, 1, 3], ValueError, r"feature '{}': offsets\[0\] = -1 is outside"),
    ],
)
def test_bad_data_is_named_as_the_caller_gave_it(backend, name, ids, offsets, error, message):
    module = by_name.build(backend)
    good, *bad = (torch.tensor(own, device=backend) for own in ([1, 2], ids, offsets))
    with pytest.raises(error, match=message.format(name)):
        module({"user" if name == "tags" else "friends": good, name: Jagged(*bad)})
        opspack.check()


def test_skipped_ids_warn_once_and_train_nothing(device):
    module, ids = by_name.build(device, bounds="warn"), torch.tensor([1, 7], device=device)
    with pytest.warns(RuntimeWarning, match="id 7") as caught:
        weights = torch.ones(2, device=device, requires_grad=True)
        module({"tags": Jagged(ids, torch.tensor([0, 2], device=device), weights)})["tags"].sum().backward()
        opspack.check()
    assert len(caught) == 1
    assert plain.dense_grads(module)[2].sum(1).tolist() == [0, 8, 0, 0, 0]


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (lambda: {}, ValueError, "features is empty"),
        (lambda: ["user"], TypeError, "features must map names"),
        (lambda: {"a": 0}, TypeError, "features must map names"),
        (lambda: {"a": "users"}, ValueError, "'a' names the table 'users'"),
        (lambda: {"a": Feature("tag", padding_idx=5)}, ValueError, "'a' has padding_idx=5"),
        (lambda: {"a": Feature("tag", "max")}, ValueError, "pooling must be one of"),
        (lambda: {"a": Feature("tag", padding_idx=0.5)}, TypeError, "padding_idx must be an int"),
    ],
)
def test_bad_features(features, error, message):
    with pytest.raises(error, match=message):
        EmbeddingDict(by_name.TABLES, features())


def test_a_feature_may_have_any_name():
    module = by_name.build(features={"a.b|c:d,e;größe": "user", "": "tag", "keys": "tag"})
    by_name.check(module, by_name.draw(module))


def test_the_flat_module_takes_a_jagged():
    module = plain.build([(9, 4)])
    torch.testing.assert_close(
        module(*Jagged(IDS, OFFSETS)), F.embedding_bag(IDS, module.table("t0"), OFFSETS[:-1], mode="sum")
    )


@pytest.mark.parametrize("join", ["cat", "stack", "after another", "reversed", "shared"])
def test_features_that_are_joined_again(device, join):
    """The first two keep the one gradient that autograd made. None keeps what something else may change."""
    module, seen = by_name.build(device), []
    ids = torch.tensor([1, 2, 2], device=device)
    user, tags = module({"user": ids, "tags": ids}).values()
    pieces = {"after another": [torch.ones_like(user), user, tags], "reversed": [tags, user]}.get(join, [user, tags])
    joined = torch.stack(pieces, 1) if join == "stack" else torch.cat(pieces, 1)
    joined.register_hook(lambda grad: seen.append(grad if join == "shared" else grad.data_ptr()))
    factors = torch.randn_like(joined)
    (joined * factors).sum().backward()
    if join == "shared":
        seen.append(seen.pop().zero_().data_ptr())
    kept = module.weight.grad._contents.read().parts[0].output_grad
    assert (kept.data_ptr() == seen[0]) == (join in ("cat", "stack"))
    of_user, of_tags = factors.flatten(1)[:, -16:].chunk(2, 1)[:: -1 if join == "reversed" else 1]
    for actual, rows in zip(plain.dense_grads(module)[::2], (of_user, of_tags), strict=True):
        torch.testing.assert_close(actual, torch.zeros_like(actual).index_add_(0, ids, rows))
