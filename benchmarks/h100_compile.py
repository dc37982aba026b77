"""Compiles base's real training step for eight H100s, with no GPU, and checks what the compiler made of it.

pip install 'jax[cuda13]'
python -m benchmarks.h100_compile
"""

import os
import re
import sys
from collections import Counter

os.environ["JAX_PLATFORMS"] = "cpu"

from jax.experimental import topologies

from transformer.config import Config
from transformer.data.batches import Shape
from transformer.model.transformer import Transformer
from transformer.sharding import make_mesh
from transformer.training.step import Trainer

# An H100 SXM's published figures, as XLA's `GpuTargetConfigProto`.
CARD = {
    "core_count": 132, "fpus_per_core": 128, "clock_rate_ghz": 1.98, "cuda_compute_capability": "{ major: 9 }",
    "device_memory_size": 79 * 2**30, "memory_bandwidth": 335 * 10**10, "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024, "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024, "registers_per_core_limit": 2**16, "registers_per_block_limit": 2**16,
    "threads_per_warp": 32, "threads_per_block_limit": 1024, "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 2**16 - 1, "block_dim_limit_z": 2**16 - 1,
}  # fmt: skip
FIELDS = " ".join(f"{name}: {value}" for name, value in CARD.items())
TARGET = f'gpu_device_info {{ {FIELDS} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}'
SHAPE = Shape(100, 256, 256)  # 25,000 tokens.


def check(kernel: str) -> bool:
    config = Config().override({"model.dtype": "bfloat16", "model.attention_kernel": kernel})
    devices = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x8").devices
    lowered = Trainer(config, Transformer(config.model, 37_000), make_mesh(config.mesh, devices)).lower(SHAPE)
    compiled, text = lowered.compile(), lowered.as_text()
    operands = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
    types, barriers = Counter(name for pair in operands for name in pair), text.count("optimization_barrier")
    memory, fused = compiled.memory_analysis(), compiled.as_text().count('custom_call_target="__cudnn$fmha')
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    print(
        f"{kernel}: operands {dict(types)}, {barriers} CPU barriers, {fused} cuDNN calls, {size / 2**30:.2f} GiB a card"
    )
    return set(types) == {"bf16"} and not barriers and bool(fused) == (kernel == "cudnn")


if __name__ == "__main__":
    sys.exit(not all([check("plain"), check("cudnn")]))
