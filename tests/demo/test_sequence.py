import torch
from torch._dynamo.utils import counters

from opspack.demo import data, sequence
from opspack.demo.__main__ import main


def test_attention_equals_the_padded_form(device):
    offsets = torch.tensor([0, 0, data.HISTORY, data.HISTORY + 1, data.HISTORY + 9], device=device)
    history = torch.randn(data.HISTORY + 9, sequence.DIM, device=device, requires_grad=True)
    queries = torch.randn(4, sequence.DIM, sequence.HEADS, device=device, requires_grad=True)
    found, expected = (attend(history, offsets, queries) for attend in (sequence.attend, sequence.attend_padded))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    grad = torch.randn_like(found)
    grads = [torch.autograd.grad(result, (history, queries), grad) for result in (found, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_learns_in_one_graph_as_the_plain_model_does(device, tmp_path, capsys):
    users, items, clicks, times = (column.tolist() for column in data.generate(0, 20_000, 100, 50))
    lines = [f"{u}\t{i}\t{2 + 3 * c}\t{t}\n" for u, i, c, t in zip(users, items, clicks, times, strict=True)]
    (tmp_path / "u.data").write_text("".join(lines))

    def score(*options):
        main([str(tmp_path / "u.data"), "--model", "sequence", "--device", device, *options])
        return float(capsys.readouterr().out.split()[-1])

    counters.clear()
    ours = score()
    assert ours > 0.8 and counters["stats"]["unique_graphs"] == 1
    with torch.compiler.set_stance("force_eager"):
        assert abs(score("--plain") - ours) < 0.005
