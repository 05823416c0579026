"""Every setting, declared once with its type, default and meaning. docs/settings.md is made from this."""

from dataclasses import dataclass, field
from typing import Any, Literal

from data_pipeline.documents.corpus import NEWEST_RULES


def setting(
    default: Any, meaning: str, *, free: bool = False, adjustable: bool = False, **bounds: float
) -> Any:
    """`free` ones may change when a run resumes, and `adjustable` ones on request.

    The bounds are `least`, `most`, `above` and `below`.
    """
    metadata = {"meaning": meaning, "free": free, "adjustable": adjustable, "bounds": bounds}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ModelSettings:
    family: Literal["roberta", "bert", "gpt2"] = setting(
        "roberta", "`roberta` and `bert` are post-LN and fill masks; `gpt2` is pre-LN and causal."
    )
    layers: int = setting(12, "Transformer layers.", least=1, most=256)
    width: int = setting(768, "Size of the residual stream.", least=1, most=32768)
    heads: int | None = setting(None, "Attention heads. Unset: one for each 64 of the width.", least=1)
    mlp_width: int | None = setting(
        None, "Size of the MLP. Unset: four times the width.", least=1, most=2**18
    )
    vocab_size: int | None = setting(
        None, "Rows of the token table. Unset: the tokenizer's size.", least=8, most=2**22
    )
    max_length: int | None = setting(
        None, "Longest row that the position table allows. Unset: `data.length`.", least=4, most=2**16
    )
    dropout: float = setting(0.1, "Dropout on embeddings and on each sublayer's output.", least=0, below=1)
    attention_dropout: float = setting(0.1, "Dropout on attention probabilities.", least=0, below=1)
    start: Literal["random", "neighbours"] = setting(
        "random",
        "A new model's weights. With `neighbours`, a few heads [begin](fast.md) on nearby positions.",
    )
    start_bias: Literal["zero", "frequencies"] = setting(
        "zero", "A new masked model's output bias: zero, or the logarithm of each token's frequency."
    )


@dataclass(frozen=True)
class DataSettings:
    # Paths are free because a run compares what they hold.
    train: tuple[str, ...] = setting((), "What `--data` gives: stores, files, folders or globs.", free=True)
    valid: tuple[str, ...] = setting((), "What `--valid` gives. Unset: documents are held out.", free=True)
    tokenizer: str | None = setting(None, "What `--tokenizer` gives.", free=True)
    text_field: str = setting("text", "What `--text-field` gives: the field or column to read.", free=True)
    documents: Literal["blocks", "lines", "files"] | None = setting(
        None, "What is one document in plain text. Unset: as the file's layout suggests.", free=True
    )
    text_rules: int = setting(
        NEWEST_RULES,
        "Edition of the rules that find documents and sentences. A run keeps its own.",
        least=1,
        most=NEWEST_RULES,
    )
    weights: tuple[float, ...] | None = setting(
        None, "Share of the rows for each of `--data`. Unset: by its size.", above=0, most=1e12
    )
    deduplicate: bool = setting(False, "Train on one copy of each document.")
    tokenizer_kind: Literal["byte-bpe", "wordpiece", "sentencepiece"] | None = setting(
        None,
        "Of the tokenizer that is trained if there is none. Unset: `wordpiece` for `bert`, else `byte-bpe`.",
        free=True,
    )
    tokenizer_size: int = setting(
        50265,
        "Entries of that tokenizer, unless `model.vocab_size` is set.",
        free=True,
        least=261,
        most=2**22,
    )
    length: int = setting(512, "Tokens in a row, `<s>` and `</s>` included.", least=4, most=2**16)
    first_length: int | None = setting(
        None, "A shorter length for the first part of `pretrain`. Unset: none.", least=4, most=2**16
    )
    first_share: float = setting(0.9, "Share of the steps that are at that length.", least=0, most=1)
    format: Literal["full-sentences", "doc-sentences", "segment-pair", "sentence-pair"] = setting(
        "full-sentences", "How text is cut into [rows](comparisons.md#formats). `gpt2` gets even blocks."
    )
    short_pairs: float = setting(
        0.0,
        "Share of the training documents whose `segment-pair` examples get a random shorter length.",
        least=0,
        most=1,
    )


@dataclass(frozen=True)
class MaskingSettings:
    mode: Literal["dynamic", "static"] = setting(
        "dynamic", "New masks each time that a row is seen, or a fixed few in turn."
    )
    copies: int = setting(10, "How many masks a row has in `static` mode.", least=1, most=10_000)
    rate: float = setting(0.15, "Share of tokens to predict in training.", above=0, most=1)
    final_rate: float | None = setting(
        None, "That share at the last step, reached linearly. Unset: it stays.", above=0, most=1
    )
    whole_words: bool = setting(False, "Predict all the tokens of a word, or none.")

    @property
    def static_copies(self) -> int | None:
        return self.copies if self.mode == "static" else None

    @property
    def highest_rate(self) -> float:
        return max(self.rate, self.final_rate or 0)


@dataclass(frozen=True)
class TrainSettings:
    init: str | None = setting(None, "What `--init` gives: the model to start from.", free=True)
    domain: str | None = setting(None, "What `--domain` gives: the prompt of that model to train with.")
    # Free because a run compares what it computes.
    objective: str | None = setting(
        None, "[Your own](architecture.md#an-objective), as `FILE.py:CLASS`. Unset: the family's.", free=True
    )
    steps: int = setting(
        500_000, "Updates in all; in `lifelong`, of a stage.", adjustable=True, least=1, below=2**31
    )
    tokens: int | None = setting(
        None,
        "In place of `train.steps`: train on this many tokens, counted as rows times their length.",
        adjustable=True,
        least=1,
        most=10**15,
    )
    batch_size: int = setting(
        8192,
        "Rows in an update, over all devices; in `finetune`, examples or windows.",
        adjustable=True,
        least=1,
        most=2**20,
    )
    first_batch_size: int | None = setting(
        None, "In `pretrain`, the batch starts at this size, and grows by it. Unset: no ramp.", least=1
    )
    batch_ramp: float = setting(0.25, "Share of the steps that it takes to grow.", above=0, most=1)
    microbatch_size: int | None = setting(
        None, "Most rows that a device takes at once. Unset: as many as fit and help.", free=True, least=1
    )
    precision: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", "Type of activations; `auto` is bfloat16 on accelerators. Weights are float32.", free=True
    )
    remat: bool = setting(False, "Recompute each layer in the backward pass, to save memory.", free=True)
    attention: Literal["auto", "xla"] = setting(
        "auto", "`auto` picks the chip's kernel; `xla` is the plain reference on every chip.", free=True
    )
    kernels: Literal["auto", "mosaic"] = setting(
        "auto", "`mosaic` asks for the fused [kernels](kernels.md) for Hopper GPUs.", free=True
    )
    products: Literal["auto", "fp8"] = setting(
        "auto",
        "`fp8` asks for the layers' [matrix products](kernels.md) in 8 bits, on Hopper GPUs.",
        adjustable=True,
    )

    @property
    def smallest_batch(self) -> int:
        return min(self.first_batch_size or self.batch_size, self.batch_size)

    @property
    def ramp_steps(self) -> int:
        """Before the first full batch."""
        return round(self.batch_ramp * self.steps) * (self.smallest_batch < self.batch_size)


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adamw", "lamb", "muon"] = setting("adamw", "The [optimizer](optimizers.md).")
    learning_rate: float = setting(6e-4, "Peak learning rate.", adjustable=True, least=0)
    scaling: Literal["off", "sqrt", "linear"] = setting(
        "off",
        "Multiply it by the batch size over the reference one, or by the root of that.",
        adjustable=True,
    )
    reference_batch_size: int | None = setting(
        None, "The batch for which the rate is stated. Unset: the recipe's.", adjustable=True, least=1
    )
    schedule: Literal["linear", "cosine", "inverse-sqrt", "wsd", "constant"] = setting(
        "linear", "How the rate [falls](optimizers.md#schedules) from its peak.", adjustable=True
    )
    warmup: float = setting(
        0.048,
        "Share of the run over which the rate rises from zero.",
        adjustable=True,
        least=0,
        below=1,
    )
    warmup_steps: int | None = setting(
        None, "In place of that share, a number of steps.", adjustable=True, least=0, below=2**31
    )
    warmup_tokens: int | None = setting(None, "Or a number of tokens.", adjustable=True, least=0, most=10**15)
    cooldown: float = setting(
        0.2, "Share of the run over which `wsd` falls to zero.", adjustable=True, above=0, most=1
    )
    beta1: float = setting(0.9, "Decay of Adam's first moment.", adjustable=True, least=0, below=1)
    beta2: float = setting(0.98, "Decay of Adam's second moment.", adjustable=True, least=0, below=1)
    momentum: float = setting(0.95, "Decay of Muon's momentum.", adjustable=True, least=0, below=1)
    epsilon: float = setting(1e-6, "Adam's epsilon.", adjustable=True, above=0)
    weight_decay: float = setting(0.01, "Decoupled decay of matrices and tables.", adjustable=True, least=0)
    clip_norm: float | None = setting(
        None, "Largest global gradient norm. Unset: no clipping.", adjustable=True, above=0
    )


@dataclass(frozen=True)
class GrowthSettings:
    method: Literal["exact", "elle"] = setting(
        "exact", "`exact` keeps the function and the optimizer's state; `elle` is the published method."
    )
    # The lists are free because a run compares the stages that they give, and later ones may change.
    layers: tuple[int, ...] = setting(
        (0,),
        "Layers added for the second stage, the third... The last repeats.",
        free=True,
        least=0,
        most=256,
    )
    width: tuple[int, ...] = setting(
        (0,), "Width added, likewise, in whole heads. The MLP follows.", free=True, least=0, most=32768
    )
    noise: float = setting(0.01, "Standard deviation of the noise that `elle` adds.", least=0)
    ramp: float = setting(
        0.1, "Share of the steps over which a widened model's LayerNorms become plain.", above=0, most=1
    )


@dataclass(frozen=True)
class LifelongSettings:
    method: Literal["elle", "naive", "replay", "ewc", "mas", "distill"] = setting(
        "elle", "ELLE, or a baseline. Only `elle` grows and has prompts."
    )
    stage_lengths: tuple[float, ...] = setting(
        (1.0,), "Each stage's updates over `train.steps`. The last repeats.", free=True, above=0, most=1000
    )
    memory_tokens: int = setting(200_000_000, "Training tokens that are kept of each domain.", least=1)
    replay: float = setting(0.1, "Share of a stage's rows that come from the memory.", least=0, below=1)
    final_replay: float | None = setting(
        None,
        "That share at a stage's end. Unset: five times as much, up to half, for ELLE with `exact` growth; "
        "otherwise the same.",
        least=0,
        most=1,
    )
    recovery: bool | None = setting(
        None, "Train on the memory alone after growing. Unset: only with `growth.method=elle`."
    )
    recovery_length: float = setting(0.25, "Updates of that recovery over the stage's.", above=0, most=1)
    prompts: bool = setting(True, "Give each domain a learned prompt.")
    strength: float | None = setting(
        None, "Weight of the penalty of `ewc`, `mas` or `distill`. Unset: the method's own.", least=0
    )


@dataclass(frozen=True)
class TaskSettings:
    name: str | None = setting(
        None, "What `--task` gives. Each [task](finetuning.md#tasks) has its own defaults."
    )
    epochs: int | None = setting(
        None, "Passes over the examples, unless `train.steps` is given.", least=1, most=10_000
    )
    patience: int | None = setting(
        None, "Stop after this many epochs without a better dev score. Unset: never.", least=1
    )
    pair_field: str | None = setting(None, "What a second `--text-field` gives.", free=True)
    label_field: str = setting("label", "What `--label-field` gives.", free=True)
    labels: str | None = setting(
        None, "Names for a model's outputs, in order, with commas between. Unset: its own.", free=True
    )
    split: Literal["train", "dev", "test"] = setting(
        "dev", "What `evaluate` scores of a task's folder.", free=True
    )
    question_tokens: int = setting(64, "Most tokens of a question, with its option if it has any.", least=1)
    stride: int | None = setting(
        None, "Tokens from one window's start to the next. Unset: a third of `data.length`.", least=1
    )
    answer_tokens: int | None = setting(
        None, "Most tokens of a predicted answer. Unset: any number.", least=1
    )
    null_threshold: float = setting(
        0.0, "Abstain where the null score beats the best span's by more than this."
    )


@dataclass(frozen=True)
class MeshSettings:
    data: int | None = setting(
        None, "Copies of the state. Unset: the devices that are left.", free=True, least=1
    )
    fsdp: int | None = setting(
        None, "Devices that share one copy of weights and moments. Unset: up to 8.", free=True, least=1
    )
    tensor: int = setting(1, "Devices that share each row's heads and MLP.", free=True, least=1)


@dataclass(frozen=True)
class ValidationSettings:
    every_steps: int = setting(
        2000, "Steps between validations, beside the first and last.", free=True, least=1
    )
    times: int | None = setting(
        None,
        "In place of that, this many in all, closer together at first. Unset: 20 in `sweep`.",
        free=True,
        least=1,
        most=10_000,
    )
    max_rows: int | None = setting(
        None, "Score only this many rows, or examples of a task, evenly spread. Unset: all.", least=1
    )


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: int | None = setting(
        None, "Steps between saves. Unset: by the clock alone.", free=True, least=1
    )
    every_minutes: float = setting(10.0, "Save after this long without a save.", free=True, above=0)
    keep: int = setting(3, "How many of the newest checkpoints stay.", free=True, least=1)


@dataclass(frozen=True)
class ResumeSettings:
    accept_changes: bool = setting(
        False, "Go on with, and record, changes to the *adjustable* settings.", free=True
    )
    from_step: int | None = setting(None, "Roll back, once, to this step's checkpoint.", free=True, least=1)
    skip_steps: int = setting(
        0, "In `pretrain`, pass over this many full batches at that step.", free=True, least=0, below=2**31
    )


@dataclass(frozen=True)
class GuardSettings:
    bad_steps: int = setting(
        10, "Stop after this many steps in a row that are not finite.", free=True, least=1
    )
    spike: float | None = setting(
        1.0,
        "Flag a rise of the smoothed pretraining loss by this many nats. Unset: none.",
        free=True,
        above=0,
    )
    spike_steps: int = setting(1000, "Stop once such a spike has lasted this long.", free=True, least=1)


@dataclass(frozen=True)
class LogSettings:
    every_steps: int = setting(10, "Steps between records of the metrics.", free=True, least=1)
    noise_scale: bool = setting(
        True, "Estimate the [gradient noise scale](studies.md#noise-scale).", free=True
    )
    wandb: str | None = setting(None, "Also log to this Weights & Biases project. Unset: none.", free=True)


@dataclass(frozen=True)
class DebugSettings:
    nans: bool = setting(False, "Stop at the first NaN or infinity, and say where it arose.", free=True)
    profile_start: int | None = setting(
        None, "First step of a profiler trace. Unset: none.", free=True, least=1
    )
    profile_steps: int = setting(3, "Steps in that trace.", free=True, least=1)


@dataclass(frozen=True)
class Settings:
    seed: int = setting(
        0, "Decides the first weights, the order of rows, masks and dropout.", least=0, below=2**32
    )
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    masking: MaskingSettings = MaskingSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    growth: GrowthSettings = GrowthSettings()
    lifelong: LifelongSettings = LifelongSettings()
    task: TaskSettings = TaskSettings()
    mesh: MeshSettings = MeshSettings()
    validation: ValidationSettings = ValidationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    resume: ResumeSettings = ResumeSettings()
    guard: GuardSettings = GuardSettings()
    log: LogSettings = LogSettings()
    debug: DebugSettings = DebugSettings()

    @property
    def new_tokenizer_kind(self) -> str:
        return self.data.tokenizer_kind or ("wordpiece" if self.model.family == "bert" else "byte-bpe")

    @property
    def new_vocabulary_size(self) -> int:
        """Where no tokenizer says otherwise."""
        return self.model.vocab_size or self.data.tokenizer_size
