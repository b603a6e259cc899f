"""Real pretrained networks. The small ones have their vocabularies cut to a workload's tokens."""

from copy import deepcopy
from functools import cache

import torch
from torch import nn

BERT = "google/bert_uncased_L-2_H-128_A-2"
PYTHIA = "EleutherAI/pythia-14m"
BERT_MASK = 103


def load(kind, name, **options):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options)


_load = cache(load)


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


def pythia(vocabulary):
    return _cut(_load("AutoModelForCausalLM", PYTHIA), vocabulary)


def masked_bert(vocabulary):
    """The mask token is numbered after the vocabulary."""
    vocabulary = torch.cat([vocabulary, torch.tensor([BERT_MASK])])
    return _cut(_load("AutoModelForMaskedLM", BERT), vocabulary)


class BertClassifier(nn.Module):
    def __init__(self, vocabulary, classes):
        super().__init__()
        self.bert = masked_bert(vocabulary).bert
        self.head = nn.Linear(128, classes)

    def forward(self, tokens):
        return self.head(self.bert(tokens).last_hidden_state.mean(1))


def with_lora(model, layers):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=layers))
