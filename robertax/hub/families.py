"""What transformers calls each family's settings and weights. The tables serve both directions."""

import re
from dataclasses import dataclass, field, replace

from data_pipeline.folders import Json


@dataclass(frozen=True)
class HubFamily:
    title: str
    model_class: str
    config_names: dict[str, str]  # By the field of Architecture.
    fixed_config: Json  # Any other value of these is another model. Each is transformers' default.
    # By parameter or module. Those that share a name lie side by side in one array, in this order.
    weight_names: dict[str, str]
    outputs_first: bool  # Whether its matrices are [outputs, inputs]. A classifier's always is.
    tied: dict[str, str]
    unused: str
    optional_prefix: str = ""
    old_endings: dict[str, str] = field(default_factory=dict)
    # For each task head, the ending of its class's name, and what it calls the head's modules.
    heads: dict[str, tuple[str, dict[str, str]]] = field(default_factory=dict)

    def with_head(self, head: str) -> HubFamily:
        if head == "language":
            return self
        ending, names = self.heads[head]
        stem = re.sub("ForMaskedLM|LMHeadModel", "", self.model_class)
        return replace(self, model_class=stem + ending, weight_names=self.weight_names | names)

    def name_of(self, name: str) -> tuple[str, int]:
        """The weight that holds one of our parameters, and a key that orders those which share it."""
        pattern, numbers = re.sub(r"\d+", "{}", name), re.findall(r"\d+", name)
        key = pattern if pattern in self.weight_names else pattern.rpartition(".")[0]
        theirs = self.weight_names[key] + pattern.removeprefix(key)
        return theirs.format(*numbers), list(self.weight_names).index(key)


NEXT_SENTENCE = "cls.seq_relationship"
_CLASSIFYING, _CHOOSING = "ForSequenceClassification", "ForMultipleChoice"
_SPAN = {"span": ("ForQuestionAnswering", {"head.classifier": "qa_outputs"})}
_LAYER = "roberta.encoder.layer.{}"
_ROBERTA = HubFamily(
    title="RoBERTa",
    model_class="RobertaForMaskedLM",
    config_names={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "mlp_width": "intermediate_size",
        "max_length": "max_position_embeddings",
        "pad_id": "pad_token_id",
        "segments": "type_vocab_size",
        "norm_epsilon": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    fixed_config={
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
    },
    weight_names={
        "embeddings.tokens": "roberta.embeddings.word_embeddings.weight",
        "embeddings.positions": "roberta.embeddings.position_embeddings.weight",
        "embeddings.segments": "roberta.embeddings.token_type_embeddings.weight",
        "embeddings.norm": "roberta.embeddings.LayerNorm",
        "layers.{}.query": f"{_LAYER}.attention.self.query",
        "layers.{}.key": f"{_LAYER}.attention.self.key",
        "layers.{}.value": f"{_LAYER}.attention.self.value",
        "layers.{}.mix": f"{_LAYER}.attention.output.dense",
        "layers.{}.attention_norm": f"{_LAYER}.attention.output.LayerNorm",
        "layers.{}.up": f"{_LAYER}.intermediate.dense",
        "layers.{}.down": f"{_LAYER}.output.dense",
        "layers.{}.mlp_norm": f"{_LAYER}.output.LayerNorm",
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        "head": "lm_head",
        # transformers' RoBERTa has no use for the second, but it keeps an export whole.
        "next_sentence.pooler": "roberta.pooler.dense",
        "next_sentence.classifier": NEXT_SENTENCE,
    },
    outputs_first=True,
    tied={
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
    unused=r"roberta\.(pooler\..*|embeddings\.(position|token_type)_ids)",
    optional_prefix="roberta.",
    heads={
        "classification": (
            _CLASSIFYING,
            {"head.pooler": "classifier.dense", "head.classifier": "classifier.out_proj"},
        ),
        "choice": (_CHOOSING, {"head.pooler": "roberta.pooler.dense", "head.classifier": "classifier"}),
        "none": ("Model", {}),
        **_SPAN,
    },
)
_BERT_POOLED = {"head.pooler": "bert.pooler.dense", "head.classifier": "classifier"}

_BERT = replace(
    _ROBERTA,
    title="BERT",
    model_class="BertForMaskedLM",
    weight_names={ours: theirs.replace("roberta.", "bert.") for ours, theirs in _ROBERTA.weight_names.items()}
    | {
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions",
    },
    tied={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    unused=_ROBERTA.unused.replace("roberta", "bert"),
    old_endings={"gamma": "weight", "beta": "bias"},  # As in the published checkpoints.
    optional_prefix="bert.",
    heads=_ROBERTA.heads
    | {"classification": (_CLASSIFYING, _BERT_POOLED), "choice": (_CHOOSING, _BERT_POOLED)},
)

_BLOCK = "transformer.h.{}"
_GPT2 = HubFamily(
    title="GPT-2",
    model_class="GPT2LMHeadModel",
    config_names={
        "vocab_size": "vocab_size",
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "max_length": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
    },
    fixed_config={
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    weight_names={
        "embeddings.tokens": "transformer.wte.weight",
        "embeddings.positions": "transformer.wpe.weight",
        "layers.{}.attention_norm": f"{_BLOCK}.ln_1",
        "layers.{}.query": f"{_BLOCK}.attn.c_attn",
        "layers.{}.key": f"{_BLOCK}.attn.c_attn",
        "layers.{}.value": f"{_BLOCK}.attn.c_attn",
        "layers.{}.mix": f"{_BLOCK}.attn.c_proj",
        "layers.{}.mlp_norm": f"{_BLOCK}.ln_2",
        "layers.{}.up": f"{_BLOCK}.mlp.c_fc",
        "layers.{}.down": f"{_BLOCK}.mlp.c_proj",
        "head.norm": "transformer.ln_f",
    },
    outputs_first=False,
    tied={"lm_head.weight": "transformer.wte.weight"},
    unused=r"transformer\.h\.\d+\.attn\.(masked_)?bias",
    optional_prefix="transformer.",  # The published checkpoints lack it.
    # transformers has no GPT-2 for multiple choice, so an option's score is a classifier's one output.
    heads=dict.fromkeys(("classification", "choice"), (_CLASSIFYING, {"head.classifier": "score"})) | _SPAN,
)

FAMILIES = {"roberta": _ROBERTA, "bert": _BERT, "gpt2": _GPT2}
# XLM-R is RoBERTa with another tokenizer.
MODEL_TYPES = {name: name for name in FAMILIES} | {"xlm-roberta": "roberta"}
