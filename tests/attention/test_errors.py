import pytest
import torch

import opspack
from tests.attention.plain import Case

BAD_DATA = [
    ({"offsets": [0, 4, 2, 9]}, r"offsets\[2\] = 2 is less than the entry before it"),
    ({"offsets": [-1, 4, 4, 9]}, r"offsets\[0\] = -1 is negative"),
    ({"offsets": [0, 4, 4, 2**40]}, rf"offsets\[3\] = {2**40} is more than the number of rows in k"),
    ({"offsets": [10]}, r"offsets\[0\] = 10 is more than"),
    ({"q_offsets": [0, 1, 1, 10]}, r"q_offsets\[3\] = 10 is more than the number of rows in q"),
    ({"q_offsets": [0, 1, 3, 4]}, "gives sequence 1 more queries, 2, than offsets gives it keys"),
    ({"num_targets": [0, 0, 5]}, r"num_targets\[2\] = 5 does not fit its sequence"),
    ({"num_targets": [-1, 0, 0]}, r"num_targets\[0\] = -1 does not fit"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_DATA)
def test_bad_data(backend, changes, message):
    (q, k, v, offsets), _ = Case((4, 0, 5), dtype=torch.float16).arguments(backend)
    given = {"offsets": offsets} | {name: torch.tensor(value, device=backend) for name, value in changes.items()}
    with pytest.raises(ValueError, match=message):
        opspack.jagged_attention(q, k, v, context=1, **given)
        opspack.check()


def heads(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q, k and v must be tensors"),
        ({"q": heads(9, 8)}, ValueError, r"q has shape \[9, 8\]; view it as \[total, heads, dim\]"),
        ({"q": heads(9, 2, 4, dtype=torch.int32)}, TypeError, "q has dtype torch.int32"),
        ({"v": heads(9, 2, 4, dtype=torch.half)}, TypeError, "v has dtype torch.float16 but q has torch.float32"),
        ({"k": heads(9, 2, 4).to("meta")}, ValueError, "k is on meta"),
        ({"k": heads(9, 1, 4)}, ValueError, "k has 1 heads but q has 2"),
        ({"k": heads(9, 2, 5)}, ValueError, "k has heads of width 5 but q of 4"),
        ({"v": heads(9, 2, 0)}, ValueError, "v has heads of width 0"),
        ({"v": heads(8, 2, 4)}, ValueError, "v has 8 rows but k has 9"),
        ({"q": heads(3, 2, 4)}, ValueError, "pass q_offsets"),
        ({"offsets": torch.zeros(0).long()}, ValueError, "offsets has no entries"),
        ({"offsets": torch.zeros(2)}, TypeError, "offsets has dtype torch.float32"),
        ({"q_offsets": torch.tensor([0, 9])}, ValueError, "q_offsets has 2 entries but offsets has 3"),
        ({"num_targets": torch.tensor([0])}, ValueError, "num_targets has 1 entries; pass one for each of 2"),
        ({"num_targets": 1}, TypeError, "num_targets is a int"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"scale": -1}, ValueError, "scale is -1.0; it must be positive"),
        ({"scale": torch.ones(())}, TypeError, "scale is a Tensor"),
        ({"divisor": float("nan")}, ValueError, "divisor is nan"),
        ({"window": 0}, ValueError, "window is 0; it must be 1 or more, or None for no window"),
        ({"window": 2.5}, TypeError, "window is a float"),
        ({"context": -1}, ValueError, "context is -1"),
        ({"max_length": -1}, ValueError, "max_length is -1"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict.fromkeys("qkv", heads(9, 2, 4)) | {"offsets": torch.tensor([0, 4, 9])}
    with pytest.raises(error, match=message):
        opspack.jagged_attention(**arguments | changes)


def test_a_second_derivative_is_refused():
    (q, k, v, offsets), _ = Case().arguments("cpu")
    (grad,) = torch.autograd.grad(
        opspack.jagged_attention(q.requires_grad_(), k, v, offsets).sum(), q, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="jagged_attention has no second derivative"):
        grad.sum().backward()
