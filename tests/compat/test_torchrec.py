"""TorchRec in one process: its tensors, its fused module and quantized inference."""

import copy

import pytest
import torch

import opspack
from tests.compat.conftest import needs_torchrec
from tests.sparse import plain
from tests.sparse.cases import compare, jagged_ids
from tests.tbe import by_name

pytestmark = needs_torchrec

KEYS = ["f0", "f1", "f2"]


@pytest.fixture
def torchrec():
    import torchrec.inference.modules

    return torchrec


def features(torchrec, device, weighted=True):
    lengths, ids, weights = jagged_ids(3, 6, rows=20)
    return torchrec.KeyedJaggedTensor(KEYS, ids, weights if weighted else None, lengths.flatten()).to(
        torch.device(device)
    )


def collection(torchrec, device, kind="EmbeddingBag", **options):
    config = getattr(torchrec, f"{kind}Config")
    dims = (8, 24) if kind == "EmbeddingBag" else (8, 8)
    tables = [config(20, dims[0], "a", feature_names=["f2", "f0"]), config(20, dims[1], "b", feature_names=["f1"])]
    return getattr(torchrec, f"{kind}Collection")(tables, device=torch.device(device), **options)


@pytest.mark.parametrize("strides", [None, [[2], [9], [7]]])
def test_keyed_jagged_tensor(torchrec, device, strides):
    flat = features(torchrec, device)
    keyed = torchrec.KeyedJaggedTensor(
        KEYS, flat.values(), flat.weights(), flat.lengths(), stride_per_key_per_rank=strides
    )
    permuted = keyed.permute([2, 0])
    for key in "f2", "f0":
        for part in "values", "weights", "lengths":
            assert torch.equal(getattr(permuted[key], part)(), getattr(keyed[key], part)())
    rows = keyed["f1"].to_dense()
    assert torch.equal(keyed["f1"].to_padded_dense(), torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))


@pytest.mark.parametrize("groups", [[["c", "a"], ["b"]], [["c", "a"], ["a"]]])
def test_regroup(torchrec, device, groups):
    from torchrec.modules.regroup import KTRegroupAsDict

    def run(pooled, keys, lengths, groups):
        keyed = list(map(torchrec.KeyedTensor, keys, lengths, pooled))
        by_name = KTRegroupAsDict(groups, ["x", "y"])(keyed)
        torch.testing.assert_close(list(by_name.values()), plain.regroup_keyed_tensor(pooled, keys, lengths, groups))
        return torchrec.KeyedTensor.regroup(keyed, groups)

    pooled = [torch.randn(5, 12), torch.randn(5, 4)]
    compare("regroup_keyed_tensor", device, pooled, [["a", "b"], ["c"]], [[4, 8], [4]], groups, function=run)


def test_fused_collection(torchrec, device):
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    reference, batch = collection(torchrec, device), features(torchrec, device, weighted=False)
    configs = reference.embedding_bag_configs()
    fused = FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 0.5}, device=torch.device(device))
    fused.load_state_dict(reference.state_dict())
    for model in reference, fused:
        model(batch).values().square().sum().backward()
    torch.optim.SGD(reference.parameters(), lr=0.5).step()
    torch.testing.assert_close(dict(fused.state_dict()), dict(reference.state_dict()))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int8, 8), (torch.quint4x2, 4)])
@pytest.mark.parametrize("kind", ["EmbeddingBag", "Embedding"])
def test_quantized_inference(torchrec, device, kind, dtype, bits):
    options = {"is_weighted": True} if kind == "EmbeddingBag" else {}
    model, batch = torch.nn.Sequential(collection(torchrec, device, kind, **options)), features(torchrec, device)

    def quantize(model):
        return torchrec.inference.modules.quantize_inference_model(copy.deepcopy(model), quantization_dtype=dtype)

    served, restored = quantize(model), quantize(torch.nn.Sequential(collection(torchrec, device, kind, **options)))
    for table in model.parameters():
        codes = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(table.data, bits)
        table.data = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(codes, bits)
    for own, saved in zip(restored.state_dict().values(), served.state_dict().values(), strict=True):
        getattr(own, "elem", own).copy_(getattr(saved, "elem", saved))

    def run(model):
        outputs = model(batch)
        return [outputs[key] if kind == "EmbeddingBag" else outputs[key].values() for key in KEYS]

    with torch.inference_mode():
        torch.testing.assert_close(run(served), run(model))
        torch.testing.assert_close(run(restored), run(model))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_embedding_dict_takes_a_keyed_jagged_tensor(torchrec, device, compiled):
    module = by_name.build(device, features={"f2": "user", "f1": opspack.Feature("user", "none"), "f0": "user"})
    keyed = features(torchrec, device).sync()
    batch = {key: opspack.Jagged(own.values(), own.offsets(), own.weights()) for key, own in keyed.to_dict().items()}
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    torch.testing.assert_close(run(keyed), module({**batch, "f1": batch["f1"]._replace(weights=None)}))
