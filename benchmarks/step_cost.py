"""The bytes that one microbatch's step moves, its temporary memory, and its time on this device.

    python benchmarks/step_cost.py tiny train.batch_size=16
    JAX_PLATFORMS=cpu python benchmarks/step_cost.py roberta_base train.batch_size=128 --h100

--h100 compiles for that card and runs nothing. It needs "jax[cuda12]", but no GPU and no driver.
Without train.attention=xla, it needs version 0.11.2 of that.
To compare two versions, run this file with each checkout in turn on PYTHONPATH.
"""

import argparse
import math
import re
import time
from collections import Counter
from unittest import mock

import jax
import numpy as np
from jax._src import xla_bridge

from data_pipeline.tokenizers import Vocabulary
from robertax.models.parameters import initial_params
from robertax.parallel.chips import Chip
from robertax.parallel.mesh import make_mesh
from robertax.recipes import load_settings
from robertax.training.feed import to_devices
from robertax.training.memory import compiled_bytes
from robertax.workflows.plan import phases_of, trainer_for

# XLA's GpuTargetConfigProto, for the SXM card.
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85000000000
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }
"""
# Without a card nothing can be timed, so every product goes to cuBLASLt.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE)


def imagine_h100(with_own_kernels):
    """Its device, with every question to the card answered and every trial passed."""
    answers = {"jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version": 91000}
    answers["robertax.kernels.cudnn.find_fault"] = answers["robertax.kernels.cudnn.find_packing_fault"] = None
    answers["robertax.training.execution.chip_of"] = Chip("gpu", "NVIDIA H100", None, "9.0")
    answers["robertax.training.trainer.chip_of"] = answers["robertax.training.execution.chip_of"]
    if with_own_kernels:
        answers["robertax.training.kernel_choice.find_fault"] = None
    for name, answer in answers.items():
        mock.patch(name, return_value=answer).start()
    jax.devices()  # Finds the plugin. jax.experimental.topologies would ask it for a real card.
    if "cuda" not in xla_bridge._topology_factories:
        raise SystemExit('--h100 needs no card, but it does need pip install "jax[cuda12]"')
    return xla_bridge._topology_factories["cuda"](
        "", target_config=H100, topology="1x1x1"
    )._make_compile_only_devices()


def bytes_by_kind(text):
    """Each kernel's operands and results, counted whole. XLA gives no count without a card."""
    sizes, totals = {}, Counter()
    for name, shapes, operation, operands, rest in INSTRUCTION.findall(text.partition("\nENTRY")[2]):
        # s8 is cuBLASLt's workspace.
        arrays = re.findall(r"\b(?!s8)(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shapes)
        sizes[name] = sum(
            int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in arrays
        )
        if operation not in ("parameter", "constant", "bitcast", "tuple", "get-tuple-element"):
            kind = "products" if "__cublas" in rest else "attention" if "__cudnn" in rest else "between"
            totals[kind] += sizes[name] + sum(
                sizes[each] for each in set(re.findall(r"%([\w.-]+)", operands))
            )
    return totals


def best_seconds(trainer, vocabulary, steps):
    """On ids that repeat as words do. A CPU is timed by its own clock, which other processes do not move."""
    rng, shape = np.random.default_rng(0), (trainer.microbatch, trainer.settings.data.length)
    batch = {
        "tokens": np.minimum(4 + rng.zipf(1.2, shape), vocabulary.size - 1).astype(np.int32),
        "lengths": np.full(shape[0], shape[1], np.int32),
        "keys": rng.integers(0, 2**32, (shape[0], 2), np.uint32),
    }
    batch, step = to_devices(batch, 1, trainer.mesh), trainer.step_function()
    state, seconds = trainer.layout.new(initial_params(trainer.model.records, 0)), []
    clock = time.process_time if trainer.chip.platform == "cpu" else time.perf_counter
    for _ in range(1 + steps):
        began = clock()
        state, _ = jax.block_until_ready(step(state, batch, 1e-5))
        seconds.append(clock() - began)
    return min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--h100", action="store_true")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    overrides = dict(word.split("=", 1) for word in options.overrides)
    rows = load_settings(options.config, overrides).train.batch_size
    settings = load_settings(options.config, overrides | {"train.microbatch_size": rows})
    vocabulary = Vocabulary(settings.new_vocabulary_size)
    *_, phase = phases_of(settings, vocabulary)
    with_own_kernels = {settings.train.kernels, settings.train.products} != {"auto"}
    devices = imagine_h100(with_own_kernels) if options.h100 else jax.devices()[:1]
    trainer = trainer_for(phase, vocabulary, make_mesh(settings.mesh, [phase.model], devices))
    compiled = (
        trainer.trace().lower().compile(trainer.model.compiler_options | (UNTUNED if options.h100 else {}))
    )
    moved = (
        bytes_by_kind(compiled.as_text())
        if options.h100
        else {"all": compiled.cost_analysis()["bytes accessed"]}
    )
    print("Moved:", ", ".join(f"{size / 1e6:,.0f} MB ({kind})" for kind, size in sorted(moved.items())))
    print(f"Temporary: {compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB")
    estimate = sum(trainer.memory(rows))
    print(f"In all: {compiled_bytes(compiled) / 1e6:,.0f} MB, estimated as {estimate / 1e6:,.0f}")
    if not options.h100:
        print(
            f"Best of {options.steps} steps: {1e3 * best_seconds(trainer, vocabulary, options.steps):,.1f} ms"
        )


if __name__ == "__main__":
    main()
