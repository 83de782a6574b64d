import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from opspack import Jagged
from opspack.demo import next_item, ranking
from opspack.demo.__main__ import main
from opspack.demo.ratings import Ratings

# User 0 has the items 5, 6, 7 and 8 in that order, user 1 has too few, and user 2 has 6, 5 and 20.
RATINGS = Ratings(
    *map(torch.tensor, ([0, 2, 0, 1, 0, 2, 0, 2], [8, 5, 5, 9, 6, 6, 7, 20], [1.0] * 8, [9, 2, 1, 0, 2, 1, 3, 3]))
)


def test_no_users_last_item_is_trained_on():
    histories = ranking.Histories(RATINGS, torch.device("cpu"))
    history, candidates = histories.batch(histories.training)
    assert (history.values.tolist(), history.offsets.tolist()) == ([5, 6, 6], [0, 2, 3])
    assert candidates.values[:, 0].tolist() == [6, 7, 5]


def test_ranks_leave_out_earlier_items_and_count_ties():
    histories = ranking.Histories(RATINGS, torch.device("cpu"))

    def low_ids_first(history):
        assert history.values.tolist() == [5, 6, 7, 6, 5]
        return -torch.arange(21.0).expand(2, -1)

    assert histories.rank(low_ids_first) == f"HR@10 0.5000, NDCG@10 {0.5 / math.log2(5 + 2):.4f}"
    assert histories.rank(lambda history: torch.zeros(2, 21)) == "HR@10 0.0000, NDCG@10 0.0000"


@pytest.mark.parametrize("activation", ["silu", "softmax"])
def test_the_model_equals_the_plain_one_whatever_rows_are_added(device, activation):
    histories = ranking.Histories(ranking.generate(0, 6, 40, 260), torch.device(device))
    batch = histories.batch(histories.training)
    grown = [Jagged(F.pad(own.values.t(), (0, 300)).t(), own.offsets) for own in batch]
    results = []
    for plain, given in (False, grown), (True, batch):
        torch.manual_seed(0)
        model = next_item.NextItemModel(histories.item_count, activation, plain).to(device)
        (loss := model(*given)).backward()
        grads = {name: own.grad.to_dense().flatten() for name, own in model.named_parameters()}
        results.append((loss, grads, model.scores(batch.history)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_learns_in_one_graph_as_the_plain_model_does(device, tmp_path, capsys):
    users, items, _, times = (column.tolist() for column in ranking.generate(0, 256, 100, 30))
    (tmp_path / "u.data").write_text(
        "".join(f"{u}\t{i}\t1\t{t}\n" for u, i, t in zip(users, items, times, strict=True))
    )
    command = [str(tmp_path / "u.data"), "--model", "next-item", "--device", device, "--epochs", "3"]

    def hit_rates(*options):
        main([*command, *options])
        popular, *_, trained = map(float, re.findall(r"HR@10 ([\d.]+)", capsys.readouterr().out))
        return popular, trained

    counters.clear()
    popular, ours = hit_rates("--checkpoint", str(tmp_path / "run.pt"))
    assert ours > popular + 0.1 and counters["stats"]["unique_graphs"] == 1
    with torch.compiler.set_stance("force_eager"):
        assert abs(hit_rates("--plain")[1] - ours) < 0.015
    with pytest.raises(SystemExit, match="not a checkpoint of this model"):
        hit_rates("--checkpoint", str(tmp_path / "run.pt"), "--activation", "softmax")


def test_histories_that_are_all_too_short(tmp_path):
    (tmp_path / "u.data").write_text("1\t2\t5\t7\n2\t2\t5\t7\n")
    with pytest.raises(SystemExit, match="no user with 3 or more ratings"):
        main([str(tmp_path / "u.data"), "--model", "next-item"])
