"""The GPUs that a plan can be made for, described as XLA's compiler wants them."""

from typing import Any, NamedTuple

_MIB = 2**20


class Card(NamedTuple):
    """The figures that CUDA reports of a GPU. XLA's cost model and its choice of kernels go by them."""

    name: str
    capability: float
    memory: int  # bytes
    bandwidth: int  # GB/s
    cores: int  # streaming multiprocessors
    units: int  # float32 units of a core
    threads: int  # that a core holds at once
    shared: int  # KiB of shared memory in a core
    cache: float  # MiB of L2
    clock: float  # GHz
    links: int  # NVLinks

    def target_config(self, cudnn: tuple[int, ...]) -> str:
        """A `GpuTargetConfigProto` in text form, for CUDA 13 and this version of cuDNN."""
        major, minor = divmod(round(self.capability * 10), 10)
        device = {
            "name": f'"{self.name}"',
            "cuda_compute_capability": {"major": major, "minor": minor}
            | ({"feature_extension": "ACCELERATED_FEATURES"} if major >= 9 else {}),
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth * 10**9,
            "core_count": self.cores,
            "fpus_per_core": self.units,
            "threads_per_core_limit": self.threads,
            "shared_memory_per_core": self.shared * 1024,
            "shared_memory_per_block_optin": (self.shared - (major >= 8)) * 1024,  # from Ampere on, CUDA keeps 1 KiB
            "l2_cache_size": int(self.cache * _MIB),
            "clock_rate_ghz": self.clock,
            "device_interconnect_info": {"active_links": self.links},
            "driver_version": '"13.0.0"',
            "runtime_version": '"13.0.0"',
            "dnn_version": f'"{cudnn[0]}.{cudnn[1]}.0"',
        }
        return _as_text(
            {
                "gpu_device_info": device | _ON_EVERY_CARD,
                "platform_name": '"CUDA"',
                "device_description_str": f'"{self.name}"',
                "dnn_version_info": {"major": cudnn[0], "minor": cudnn[1]},
                "runtime_version": {"major": 13},
            }
        )


CARDS = {
    "t4": Card("Tesla T4", 7.5, 15095 * _MIB, 320, 40, 64, 1024, 64, 4, 1.59, 0),
    "l4": Card("NVIDIA L4", 8.9, 22693 * _MIB, 300, 58, 128, 1536, 100, 48, 2.04, 0),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 8.0, 42298834944, 1555, 108, 64, 2048, 164, 40, 1.41, 12),
    "a100": Card("NVIDIA A100-SXM4-80GB", 8.0, 85100068864, 2039, 108, 64, 2048, 164, 40, 1.41, 12),
    "h100": Card("NVIDIA H100 80GB HBM3", 9.0, 84942979072, 3352, 132, 128, 2048, 228, 50, 1.98, 18),
    "h200": Card("NVIDIA H200", 9.0, 143771 * _MIB, 4800, 132, 128, 2048, 228, 50, 1.98, 18),
    "b200": Card("NVIDIA B200", 10.0, 191502876672, 7672, 148, 128, 2048, 228, 126.5, 1.965, 18),
}

_ON_EVERY_CARD = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "shared_memory_per_block": 49152,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    **{f"block_dim_limit_{dim}": most for dim, most in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{dim}": most for dim, most in zip("xyz", (1024, 1024, 64), strict=True)},
}


def _as_text(message: dict[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {_as_text(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in message.items()
    )
