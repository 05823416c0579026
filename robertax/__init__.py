"""Pretraining, fine-tuning and lifelong learning in JAX. Each command is a function here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from data_pipeline.errors import Unavailable, UserError
from robertax.errors import Diverged, Interrupted

if TYPE_CHECKING:
    from robertax.workflows.bench import bench
    from robertax.workflows.evaluate import evaluate
    from robertax.workflows.export import export
    from robertax.workflows.finetune import finetune
    from robertax.workflows.grow import grow
    from robertax.workflows.inspect import inspect
    from robertax.workflows.lifelong import lifelong
    from robertax.workflows.plan import plan
    from robertax.workflows.predict import predict
    from robertax.workflows.prepare import prepare
    from robertax.workflows.pretrain import pretrain
    from robertax.workflows.report import report
    from robertax.workflows.sweep import sweep
    from robertax.workflows.tokenizer import tokenizer

__version__ = "0.1.0"

__all__ = [
    "Diverged",
    "Interrupted",
    "Unavailable",
    "UserError",
    "bench",
    "evaluate",
    "export",
    "finetune",
    "grow",
    "inspect",
    "lifelong",
    "plan",
    "predict",
    "prepare",
    "pretrain",
    "report",
    "sweep",
    "tokenizer",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and the text commands do not wait for JAX.
    if name in __all__:
        return getattr(import_module(f"robertax.workflows.{name}"), name)
    raise AttributeError(f"module 'robertax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
