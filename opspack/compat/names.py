"""What each module of `fbgemm_gpu` holds."""

from typing import Any

import torch

from opspack.compat import enums, helpers, inference, split_state
from opspack.compat.communication import QuantizationContext, QuantizedCommCodec
from opspack.compat.dense import DenseTableBatchedEmbeddingBagsCodegen
from opspack.compat.pooled import PermutePooledEmbeddings, PermutePooledEmbeddingsSplit
from opspack.compat.training import DoesNotHavePrefix, SplitTableBatchedEmbeddingBagsCodegen
from opspack.compat.training_options import CACHE_WAYS
from opspack.compat.unsupported import function, placeholder

Names = dict[str, Any]


def _named(*things: Any) -> Names:
    return {thing.__name__: thing for thing in things}


def _missing(names: str) -> Names:
    return _named(*map(placeholder, names.split()))


def _missing_functions(names: str) -> Names:
    return {name: function(name) for name in names.split()}


_CONFIGS = {
    **_named(enums.EmbOptimType, enums.SparseType, enums.EmbeddingLocation),
    **_named(enums.QuantizationConfig, enums.FP8QuantizationConfig),
    "sparse_type_to_int": enums.SparseType.as_int,
    "sparse_type_int_to_dtype": lambda ty: enums.SparseType.from_int(ty).as_dtype(),
}
_SSD_CONFIGS = _named(enums.BackendType) | _missing("EvictionPolicy KVZCHParams KVZCHTBEConfig")
_SSD = (
    _SSD_CONFIGS | _missing("SSDTableBatchedEmbeddingBags SSDIntNBitTableBatchedEmbeddingBags") | {"ASSOC": CACHE_WAYS}
)
_MONITORING = _missing("TBEStatsReporter TBEStatsReporterConfig")
_COMMON = {
    **_named(enums.BoundsCheckMode, enums.CacheAlgorithm, enums.ComputeDevice, enums.EmbeddingLocation),
    **_named(enums.EmbeddingSpecInfo, enums.MultiPassPrefetchConfig, enums.PoolingMode, enums.RecordCacheMetrics),
    **_named(inference.round_up, split_state.SplitState),
    **_SSD_CONFIGS,
    "DEFAULT_SCALE_BIAS_SIZE_IN_BYTES": inference.SCALE_BIAS_BYTES,
    "get_new_embedding_location": enums.EmbeddingLocation.from_device_and_clf,
}
_OPTIMIZER_CONFIGS = {
    **_named(enums.UserEnabledConfigDefinition, enums.WeightDecayMode),
    **_missing(
        "CounterBasedRegularizationDefinition CounterWeightDecayMode CowClipDefinition EmainplaceModeDefinition "
        "EnsembleModeDefinition GlobalWeightDecayDefinition GradSumDecay LearningRateMode StepMode TailIdThreshold"
    ),
    "DoesNotHavePrefix": DoesNotHavePrefix,
}
_CACHE_CONFIGS = {**_named(enums.CacheAlgorithm, enums.MultiPassPrefetchConfig), "DEFAULT_ASSOC": CACHE_WAYS}
_TRAINING = {
    **_COMMON,
    **_MONITORING,
    **_OPTIMIZER_CONFIGS,
    **_CACHE_CONFIGS,
    **_named(SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen),
    **_named(enums.RESParams, enums.SparseType, split_state.apply_split_helper, split_state.construct_split_state),
    "OptimType": enums.EmbOptimType,
    "INT8_EMB_ROW_DIM_OFFSET": 8,
    "get_available_compute_device": enums.ComputeDevice.get_available,
}
_INFERENCE = {
    **_COMMON,
    **_named(inference.IntNBitTableBatchedEmbeddingBagsCodegen, enums.SparseType),
    **_named(inference.rounded_row_size_in_bytes, inference.unpadded_row_size_in_bytes),
    "align_to_cacheline": lambda a: inference.round_up(a, 128),
}
_QUANTIZE_UTILS = {
    **_named(enums.RoundingMode, enums.SparseType, helpers.fp32_to_bf16_with_clamp, helpers.fp32_to_fp16_with_clamp),
    **_missing_functions("fp32_to_hfp8_with_clamp fp32_to_mx4 hfp8_to_fp32 mx4_to_float mx4_to_fp32"),
    "fp16_to_fp32": lambda tensor: tensor.float(),
    "bf16_to_fp32": lambda tensor: tensor.view(torch.bfloat16).float(),
}
_TBE_UTILS = {
    **_named(helpers.get_device, helpers.get_table_batched_offsets_from_dense, helpers.to_device, inference.round_up),
    **_missing_functions("b_indices dequantize_embs fake_quantize_embs generate_requests quantize_embs"),
    **_missing("TBERequest"),
}

MODULES: dict[str, Names] = {
    "": {"__version__": "1.9.0+opspack", "__variant__": "opspack", "open_source": True},
    "permute_pooled_embedding_modules": _named(PermutePooledEmbeddings),
    "permute_pooled_embedding_modules_split": _named(PermutePooledEmbeddingsSplit),
    "quantize_comm": _named(QuantizationContext, QuantizedCommCodec) | _QUANTIZE_UTILS,
    "quantize_utils": _QUANTIZE_UTILS,
    "runtime_monitor": _MONITORING,
    "sparse_ops": {},
    "split_embedding_configs": _CONFIGS,
    "split_embedding_inference_converter": _missing("SplitEmbInferenceConverter"),
    "split_embedding_utils": _TBE_UTILS,
    "split_table_batched_embeddings_ops": _TRAINING | _INFERENCE,
    "split_table_batched_embeddings_ops_common": _COMMON,
    "split_table_batched_embeddings_ops_inference": _INFERENCE,
    "split_table_batched_embeddings_ops_training": _TRAINING,
    "tbe": {},
    "tbe.cache": _CACHE_CONFIGS,
    "tbe.cache.cache_config": _CACHE_CONFIGS,
    "tbe.cache.kv_embedding_ops_inference": _missing("KVEmbeddingInference"),
    "tbe.config": _COMMON | _OPTIMIZER_CONFIGS,
    "tbe.config.embedding_config": _COMMON,
    "tbe.config.optimizer_config": _OPTIMIZER_CONFIGS,
    "tbe.monitoring": _MONITORING,
    "tbe.ssd": _SSD,
    "tbe.ssd.training": _SSD,
    "tbe.ssd.utils": {},
    "tbe.ssd.utils.partially_materialized_tensor": _missing("PartiallyMaterializedTensor"),
    "tbe.utils": _TBE_UTILS,
}
"""By path below `fbgemm_gpu`, parents first."""
