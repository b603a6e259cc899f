"""Every optimizer in the benchmark as `adlr compare` takes it, and where its search begins.

In the braces go a workload's decoupled weight decay, or the L2 that stands for it.
"""

from benchmarks.quality.ablations import WITHOUT

HERE, DECAY, L2 = "benchmarks.quality", "weight_decay={decay}", "weight_decay={l2}"
WRAPPABLE = {
    "lion": ("lion_pytorch.Lion,weight_decay={fivefold}", 1e-3),  # its authors advise 3 to 10
    "soap": (f"pytorch_optimizer.SOAP,{DECAY}", 8e-3),
    "ademamix": (f"pytorch_optimizer.AdEMAMix,weight_decouple=true,{DECAY}", 4e-3),
    "adamw-8-bit": (f"bitsandbytes.optim.AdamW8bit,{DECAY}", 4e-3),
    "rmsprop": (f"torch.optim.RMSprop,{L2}", 4e-3),
    "adagrad": (f"adagrad,{L2}", 0.032),
    "adafactor": (f"torch.optim.Adafactor,{DECAY}", 0.032),
    "nadam": (f"torch.optim.NAdam,decoupled_weight_decay=true,{DECAY}", 4e-3),
}
TUNED = {
    "adamw": (f"adamw,{DECAY}", 4e-3),
    "muon": (f"muon,{DECAY}", 4e-3),
    "sgd": (f"sgd,{L2}", 0.064),
    "schedule-free": (f"schedule-free,{DECAY}", 8e-3),
    "adamw-our-betas": (f"adamw,betas=(0.85,0.99),eps=1e-12,{DECAY}", 4e-3),
    "adamw-constant": (f"adamw,schedule=constant,{DECAY}", 4e-3),
    **WRAPPABLE,
}
UNTUNED = {
    "schedule-free-2.5e-3": f"schedule-free,lr=2.5e-3,{DECAY}",
    "prodigy": f"prodigy,{DECAY}",
    "d-adaptation": f"dadaptation.DAdaptAdam,lr=1,decouple=true,{DECAY}",
    "dog": f"{HERE}.rivals.AveragedDoG,lr=1,schedule=None,reps_rel={{first_distance}},{L2}",
    "mechanic": f"{HERE}.rivals.Mechanic,lr=1,{DECAY}",
    "adlr-sgd": f"adlr,{L2}",
    **{name: f"{name},{DECAY}" for name in ("adlr-auto", "adlr-adamw", "adlr-muon")},
    **{f"adaptive-{k}": text.replace(",", ":drift,", 1) for k, (text, _) in WRAPPABLE.items()},
}
VARIANTS = {
    "adlr-auto-no-validation": f"adlr-auto,keep_best=false,{DECAY}",
    "adlr-auto-no-end": f"adlr-auto,total_steps=None,{DECAY}",
    "adlr-auto-linear": f"adlr-auto,total_steps=None,schedule=decay,{DECAY}",
    "adlr-adamw-bfloat16": f"{HERE}.ablations.InBfloat16:drift,{DECAY}",
    **{f"without-{m}": f"{HERE}.ablations.Without:drift,mechanism={m!r},{DECAY}" for m in WITHOUT},
}
CONTENDERS = TUNED | {name: (text, None) for name, text in (UNTUNED | VARIANTS).items()}
RIVALS, SELF_TUNING = ["adamw", "muon", "schedule-free"], ["prodigy", "schedule-free-2.5e-3"]
CONTEST = ["adlr-auto", *RIVALS, *SELF_TUNING]


def reference_of(name):
    """The optimizer by whose scores this one's are divided."""
    if name in VARIANTS:
        return "adlr-auto" if name.startswith("adlr-auto") else "adlr-adamw"
    return name.partition("adaptive-")[2] or "adamw"
