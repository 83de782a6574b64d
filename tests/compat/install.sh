#!/bin/sh
# Installs TorchRec without FBGEMM. Usage: install.sh PYTHON [TORCHREC_VERSION]
set -eu
"$1" -m pip install --quiet tensordict torchmetrics==1.0.3 pyre-extensions iopath tqdm
"$1" -m pip install --quiet --no-deps "torchrec==${2:-1.9.*}"
