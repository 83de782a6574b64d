"""The launchers of attention: Triton on CUDA, C++ on the CPU, and a reference."""

from opspack.attention.kernels import cpu, cuda, reference
from opspack.runtime.dispatch import Backends

attend = Backends(cuda.attend, cpu.attend, reference.attend)
"""`attend(device, problem, out, log_sums)`"""

differentiate = Backends(cuda.differentiate, cpu.differentiate, reference.differentiate)
"""`differentiate(device, problem, grad, out, log_sums, (q_grad, k_grad, v_grad))`"""
