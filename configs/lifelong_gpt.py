"""ELLE's GPT, in the stages of its small BERT. The layers are GPT-2's, so that transformers loads them."""

from ml_collections import ConfigDict
from robertax.configs import lifelong_bert_small


def get_config() -> ConfigDict:
    config = lifelong_bert_small.get_config()
    config.model.family = "gpt2"
    config.optimizer.schedule = "inverse-sqrt"
    config.optimizer.warmup = 0.16
    return config
