"""RoBERTa-large as in Liu et al. 2019, Table 9."""

from ml_collections import ConfigDict
from robertax.configs import roberta_base


def get_config() -> ConfigDict:
    config = roberta_base.get_config()
    config.model.layers = 24
    config.model.width = 1024
    config.optimizer.learning_rate = 4e-4
    config.optimizer.warmup = 30_000 / 500_000
    return config
