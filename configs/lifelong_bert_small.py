"""ELLE's small BERT, which is a RoBERTa: from 6 layers of width 384 to 12 of 768 over five domains."""

from ml_collections import ConfigDict

from robertax.recipes import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.layers, config.growth.layers = 6, (2, 2, 1, 1, 0)
    config.model.width, config.growth.width = 384, (128, 128, 64, 64, 0)
    config.train.steps = 20_000
    config.lifelong.stage_lengths = (62_500 / 20_000, 1)
    config.train.batch_size = 2048
    config.optimizer.learning_rate = 5e-4
    config.optimizer.warmup = 0.08
    config.validation.every_steps = 1000
    return config
