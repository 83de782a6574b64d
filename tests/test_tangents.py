"""No op has a forward-mode derivative, and each family says so in place of giving zeros."""

import pytest
import torch

import opspack

IDS = torch.tensor([1, 0])
CALLS = {
    "put": lambda x: opspack.masked_index_put(torch.zeros(3, 2), IDS, x),
    "put_": lambda x: opspack.masked_index_put_(torch.zeros(3, 2), IDS, x),
    "select": lambda x: opspack.masked_index_select(x, IDS, torch.zeros(3, 2)),
    "group": lambda x: opspack.group_index_select_dim0([x], [IDS]),
    "select_": lambda x: opspack.masked_index_select_(torch.zeros(2, 2), IDS, x),
    "permute_pooled": lambda x: opspack.permute_pooled_embs(x, [0, 1, 2], [1, 0]),
    "regroup": lambda x: opspack.regroup_keyed_tensor([x], [["a", "b"]], [[1, 1]], [["b"]])[0],
    "permute": lambda x: opspack.permute_1D_sparse_data(IDS, torch.tensor([1, 1]), x)[1],
    "lookup": lambda x: MODULE(IDS, torch.tensor([0, 2]), x[0]),
}
MODULE = opspack.TableBatchedEmbedding([opspack.Table("a", 2, 2)])


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_is_refused(name):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(CALLS[name], (torch.ones(2, 2),), (torch.ones(2, 2),))
