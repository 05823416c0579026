"""ELLE at a size that goes through five domains in under two minutes on two CPU cores. It grows twice."""

from ml_collections import ConfigDict
from robertax.configs import tiny


def get_config() -> ConfigDict:
    config = tiny.get_config()
    config.model.layers, config.growth.layers = 1, (1, 0)
    config.model.width, config.growth.width = 64, (64, 64, 0)
    config.train.steps = 200
    config.lifelong.stage_lengths = (3, 1)
    config.lifelong.memory_tokens = 100_000
    config.optimizer.clip_norm = 1.0
    config.validation.every_steps = 100
    config.validation.max_rows = 256
    return config
