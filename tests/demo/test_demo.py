import re

import pytest
import torch

from opspack.demo import data, training
from opspack.demo.__main__ import main
from opspack.demo.ratings import Ratings


@pytest.fixture
def file(tmp_path):
    users, items, clicks, times = (column.tolist() for column in data.generate(0, 20_000, 100, 50))
    lines = [f"{u}\t{i}\t{2 + 3 * c}\t{t}\n" for u, i, c, t in zip(users, items, clicks, times, strict=True)]
    (tmp_path / "u.data").write_text("".join(lines))
    return str(tmp_path / "u.data")


def test_learns_as_the_plain_model_does_and_resumes(device, file, tmp_path, capsys):
    def run(*options):
        main([file, "--device", device, *options])
        output = capsys.readouterr().out
        assert re.search(r"[\d,]+ samples a second.*\nAUC 0\.\d{3}\n$", output)
        return output, float(output.split()[-1])

    output, score = run()
    assert "Resumed from the checkpoint of epoch 2" in output and score > 0.8
    assert abs(run("--plain")[1] - score) < 0.005
    checkpoint = "--checkpoint", str(tmp_path / "run.pt")
    run(*checkpoint, "--epochs", "3")
    output, resumed = run(*checkpoint)
    assert "Epoch 3" not in output and "Epoch 4" in output and abs(resumed - score) < 0.0015


def test_raw_ids(device, file, capsys):
    def score(*options):
        main([file, "--device", device, "--ids", *options])
        return float(capsys.readouterr().out.split()[-1])

    assert score("dynamic") > max(score("folded", "--room", "0.2") + 0.05, 0.8)


def test_another_file_is_not_overwritten(file, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="notes is not a checkpoint of this model"):
        main([file, "--checkpoint", str(tmp_path / "notes")])
    assert (tmp_path / "notes").read_text() == "mine"


def test_unusable_ratings(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot be read \(No such file"):
        main([str(tmp_path / "u.data")])
    (tmp_path / "u.data").write_text("1\t2\t5\t7\n" * 50)
    with pytest.raises(SystemExit, match="50 ratings, 50 of them 4 or more"):
        main([str(tmp_path / "u.data")])


def test_history_holds_the_users_earlier_items_only():
    found = Ratings(*map(torch.tensor, ([1, 0, 1, 1], [5, 6, 7, 8], [0.0, 1, 0, 1], [30, 99, 10, 20])))
    batch = data.Samples(found, 0, torch.device("cpu")).batch(torch.tensor([3, 0, 2]))
    user, item, history = batch.features.values()
    assert (user.tolist(), item.tolist()) == ([1, 0, 1], [5, 6, 8])
    assert (history.values.tolist(), history.offsets.tolist()) == ([7, 8, 7], [0, 2, 2, 3])


def test_auc_counts_pairs():
    scores, clicks = torch.randint(5, (60,)), torch.randint(2, (60,))
    pairs = (scores[clicks == 1, None] - scores[clicks == 0]).sign().double()
    assert training.auc(scores, clicks) == pytest.approx((pairs.mean().item() + 1) / 2)
