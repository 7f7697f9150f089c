"""How long a context a model can follow, once its positions are scaled."""

import structlog

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import UsageError

log = structlog.get_logger()


def reach_of(settings: ModelSettings, trained: int, causal: bool = True) -> int:
    """Warns if the settings ask for more, which a model that is not causal will not get."""
    scaling, scale, original = settings.rope_scaling, settings.rope_scale, settings.yarn_orig_ctx
    if scaling == "none" and scale not in (None, 1):
        raise UsageError("--rope-scale has no effect with --rope-scaling none. Leave one out.")
    if original and scaling in ("none", "linear"):
        raise UsageError(f"--yarn-orig-ctx has no effect with --rope-scaling {scaling}. Use yarn.")
    reach = max(16, int((original or trained) * scale)) if scale else trained
    if settings.ctx_size and settings.ctx_size > reach and not causal:
        message = f"--ctx-size is {settings.ctx_size}, but this encoder takes only {reach} tokens."
        log.warning(message, model=settings.model)
    elif settings.ctx_size and settings.ctx_size > reach:
        scaled = f", or {reach} as scaled" if reach != trained else ""
        factor = -(-settings.ctx_size // (original or trained))
        log.warning(
            f"--ctx-size is {settings.ctx_size}, but the model was trained for {trained} tokens"
            f"{scaled}, and answers get worse past that. If its makers allow for it, use "
            f"--rope-scaling yarn --rope-scale {factor} --yarn-orig-ctx {original or trained}.",
            model=settings.model,
        )
    return reach
