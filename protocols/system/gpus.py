"""The variables through which a process is given its GPUs."""

from collections.abc import Mapping

NVIDIA, AMD = GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# With those that we never set, and only keep from being widened. Some of them take an empty value for no limit.
RESTRICTING_VARIABLES = (*GPU_VARIABLES, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


def gpu_variable(env: Mapping[str, str]) -> str:
    """NVIDIA's if both are set, since AMD's runtime heeds that too, among the GPUs that its own leaves."""
    return AMD if AMD in env and NVIDIA not in env else NVIDIA
