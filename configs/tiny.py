"""The paper's method at a size that trains in about a minute on two CPU cores."""

from ml_collections import ConfigDict

from robertax.recipes import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.layers = 2
    config.model.width = 128
    # A run this short has nothing to overfit, and dropout would only slow it.
    config.model.dropout = config.model.attention_dropout = 0.0
    config.data.tokenizer_size = 2048
    config.data.length = 64
    config.train.steps = 2000
    config.train.batch_size = 32
    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup = 0.1
    config.validation.every_steps = 500
    config.checkpoint.every_steps = 500
    config.log.every_steps = 100
    return config
