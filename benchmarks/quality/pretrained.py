"""Real pretrained networks. The small ones have their vocabularies cut to a workload's tokens."""

from copy import deepcopy
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

BERT = "google/bert_uncased_L-2_H-128_A-2"
PYTHIA = "EleutherAI/pythia-14m"
BERT_MASK = 103


def load(kind, name, **options):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options)


@cache
def _load(kind, name):
    with torch.random.fork_rng(devices=[]):  # or a process's first run would draw other numbers
        return load(kind, name)


def _cut(model, vocabulary):
    model = deepcopy(model)
    size = model.config.vocab_size
    cut = {w: nn.Parameter(w.detach()[vocabulary]) for w in model.parameters() if len(w) == size}
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, cut.get(weight, weight))
        if isinstance(layer, nn.Embedding):
            layer.padding_idx = None
    return model


def pythia(vocabulary, lora):
    model = _cut(_load("AutoModelForCausalLM", PYTHIA), vocabulary)
    return with_lora(model, ["query_key_value"]) if lora else model


def masked_bert(vocabulary, lora=False):
    """The mask token is numbered after the vocabulary."""
    model = _cut(_load("AutoModelForMaskedLM", BERT), F.pad(vocabulary, (0, 1), value=BERT_MASK))
    return with_lora(model, ["query", "value"]) if lora else model


class BertClassifier(nn.Module):
    def __init__(self, vocabulary, classes):
        super().__init__()
        self.bert = masked_bert(vocabulary).bert
        self.head = nn.Linear(128, classes)

    def forward(self, tokens):
        return self.head(self.bert(tokens).last_hidden_state.mean(1))


def with_lora(model, layers, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=layers, **options))
