"""FBGEMM's enums and small records, with its names and values."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class _Named(enum.IntEnum):
    @classmethod
    def str_values(cls) -> list[str]:
        return [member.name.lower() for member in cls]

    @classmethod
    def from_str(cls, key: str) -> Any:
        if key not in cls.str_values():
            raise ValueError(f"{key!r} is no {cls.__name__}; use one of {cls.str_values()}")
        return cls[key.upper()]


class PoolingMode(_Named):
    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self != PoolingMode.NONE


class EmbeddingLocation(_Named):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def from_device_and_clf(cls, device: torch.device, cache_load_factor: float) -> "EmbeddingLocation":
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"cache_load_factor is {cache_load_factor}; it must be from 0 to 1")
        by_factor: dict[float, EmbeddingLocation] = {0: cls.MANAGED, 1: cls.DEVICE}
        return cls.HOST if device.type == "cpu" else by_factor.get(cache_load_factor, cls.MANAGED_CACHING)


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class EmbeddingSpecInfo(enum.IntEnum):
    feature_names = 0
    rows = 1
    dims = 2
    sparse_type = 3
    embedding_location = 4


class BackendType(_Named):
    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


class RoundingMode(enum.IntEnum):
    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


class EmbOptimType(enum.Enum):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"

    def __str__(self) -> str:
        return self.value

    def state_size_table(self, D: int) -> dict[str, int]:
        """The elements of each state in a row. FBGEMM tells them only for the optimizers of its SSD tables."""
        sizes = {
            "EXACT_ROWWISE_ADAGRAD": {"momentum1": 1},
            "ROWWISE_RMSPROP_AR": {"momentum1": 1, "prev_iter": 1},
            "PARTIAL_ROWWISE_ADAM": {"momentum1": D, "momentum2": 1},
            "ADAM": {"momentum1": D, "momentum2": D},
        }
        return sizes.get(self.name, {})

    def state_names(self) -> list[str]:
        return list(self.state_size_table(1))


class QuantizationConfig:
    def __init__(self) -> None:
        self.config: dict[str, Any] = {}

    def get(self, name: str) -> int:
        return self.config.get(name, -1)


class FP8QuantizationConfig(QuantizationConfig):
    def __init__(self, exponent_bits: int, exponent_bias: int) -> None:
        largest = 2.0 ** (2**exponent_bits - 2 - exponent_bias) * (2 - 2.0 ** (exponent_bits - 7))
        self.config = {"exponent_bits": exponent_bits, "exponent_bias": exponent_bias, "max_position": largest}


class _Traits(NamedTuple):
    number: int
    bits: int
    dtype: torch.dtype


_TRAITS = {
    "fp32": _Traits(0, 32, torch.float32),
    "fp16": _Traits(1, 16, torch.float16),
    "int8": _Traits(2, 8, torch.uint8),
    "int4": _Traits(3, 4, torch.quint4x2),
    "int2": _Traits(4, 2, torch.quint2x4),
    "bf16": _Traits(5, 16, torch.bfloat16),
    "fp8": _Traits(6, 8, torch.uint8),
    "mx4": _Traits(7, 4, torch.uint8),
    "nfp8": _Traits(8, 8, torch.float8_e4m3fn),
}


class SparseType(enum.Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        if ty not in range(len(_TRAITS)):
            raise ValueError(f"{ty!r} is the number of no SparseType; use 0 to {len(_TRAITS) - 1}")
        return SparseType(list(_TRAITS)[ty])

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        stored = {torch.int8: torch.uint8, torch.float8_e4m3fnuz: torch.float8_e4m3fn}.get(dtype, dtype)
        if stored == torch.uint8 and is_mx:
            return SparseType.MX4
        for name, traits in _TRAITS.items():
            if traits.dtype == stored:
                return SparseType(name)
        raise ValueError(f"no SparseType has the dtype {dtype}; use one such as torch.float32 or torch.uint8")

    def as_int(self) -> int:
        return _TRAITS[self.value].number

    def as_dtype(self) -> torch.dtype:
        return _TRAITS[self.value].dtype

    def bit_rate(self) -> int:
        return _TRAITS[self.value].bits

    def align_size(self) -> int:
        """Elements in 4 bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return "fp" in self.value or self == SparseType.BF16

    def default_config(self) -> QuantizationConfig:
        return FP8QuantizationConfig(4, 7) if self == SparseType.FP8 else QuantizationConfig()


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 2**20


class UserEnabledConfigDefinition(NamedTuple):
    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclass
class RESParams:
    """Settings for streaming rows to a server. TorchRec fills one in even where streaming is off."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
