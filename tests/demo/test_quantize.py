import re

import pytest

from opspack.demo.__main__ import main
from tests.demo.test_demo import file  # noqa: F401


def test_reports_auc_and_size_before_and_after(device, file, tmp_path, capsys):  # noqa: F811
    for format, shrinks_to, loses_under in ("int8", 0.34, 0.002), ("int4", 0.22, 0.02):
        main([file, "--device", device, "--checkpoint", str(tmp_path / "run.pt"), "--quantize", format])
        lines = re.findall(r"(\w+) tables: ([\d,]+) bytes, AUC (0\.\d{4})\n", capsys.readouterr().out)
        labels, sizes, scores = zip(*lines, strict=True)
        before, after = (int(size.replace(",", "")) for size in sizes)
        assert labels == ("fp32", format) and after < shrinks_to * before
        assert float(scores[0]) > 0.8 and abs(float(scores[0]) - float(scores[1])) < loses_under


def test_plain_tables_cannot_be_quantized(capsys):
    with pytest.raises(SystemExit):
        main(["--plain", "--quantize", "int8"])
    assert "leave out --plain" in capsys.readouterr().err
