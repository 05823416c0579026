"""The least training that makes a widened model, given with --init, one that transformers loads."""

from ml_collections import ConfigDict

from robertax.recipes import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.train.steps = 200
    config.train.batch_size = 32
    config.growth.ramp = 0.7
    config.optimizer.learning_rate = 2e-5
    config.optimizer.warmup = 0.1
    config.optimizer.clip_norm = 1.0
    config.validation.max_rows = 256
    return config
