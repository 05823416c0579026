"""ELLE's large BERT: from 12 layers of width 768 to 24 of 1024 over five domains."""

from ml_collections import ConfigDict
from robertax.configs import lifelong_bert_small


def get_config() -> ConfigDict:
    config = lifelong_bert_small.get_config()
    config.model.layers, config.growth.layers = 12, (3, 3, 3, 3, 0)
    config.model.width, config.growth.width = 768, (192, 64, 0)
    config.growth.noise = 0.0
    config.lifelong.recovery_length = 1000 / 20_000
    config.optimizer.learning_rate = 2.5e-4
    config.optimizer.warmup = 0.2
    return config
