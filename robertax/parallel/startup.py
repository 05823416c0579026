"""Starts JAX."""

import jax

from data_pipeline.errors import UserError
from data_pipeline.folders import cache_folder


def start_devices() -> list[jax.Device]:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if jax.process_count() > 1:
        raise UserError(
            f"robertax runs on one host's devices so far, and JAX found {jax.process_count()} hosts"
        )
    return jax.devices()
