"""GPT-2's smallest shape and its batch. The paper gives no optimizer settings; these are common ones."""

from ml_collections import ConfigDict

from robertax.recipes import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.family = "gpt2"
    config.model.max_length = config.data.length = 1024
    config.data.tokenizer_size = 50257
    config.train.steps = 100_000
    config.train.batch_size = 512
    config.optimizer.warmup = 0.01
    config.optimizer.beta2 = 0.95
    config.optimizer.epsilon = 1e-8
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0
    return config
