"""Names for timm's `create_optimizer_v2`."""

from timm.optim._optim_factory import OptimInfo, default_registry

from adlr.optimizers import AdLR, AdLRAdamW, AdLRMuon


def register() -> None:
    """Adds `adlr`, `adlradamw` and `adlrmuon`. They have no underscores, which timm cuts at."""
    for optimizer in (AdLR, AdLRAdamW, AdLRMuon):
        is_sgd = optimizer is AdLR
        default_registry.register(
            OptimInfo(
                optimizer.name.lower(),
                optimizer,
                description=f"{optimizer.name}, which finds its own learning rate",
                has_momentum=is_sgd,
                has_eps=not is_sgd,
                has_betas=not is_sgd,
            )
        )
