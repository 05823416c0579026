"""RoBERTa-base as in Liu et al. 2019, Table 9."""

from ml_collections import ConfigDict

from robertax.recipes import default_config


def get_config() -> ConfigDict:
    # The defaults are the paper's for this model: see robertax/settings.py.
    config = default_config()
    config.model.max_length = 512
    return config
