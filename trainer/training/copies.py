"""A `copy_of` model starts as its source does: with its LoRA, and with its weights from `checkpoint.init_from`.

A frozen copy that is then more than its base goes into every checkpoint, since its start may be gone at a resume.
"""

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.families.base import Pipeline
from trainer.models.lora import LoraSpec
from trainer.models.spec import ModelSpec
from trainer.training.resume import Start


def start_copies(config: Config, pipeline: Pipeline, start: Start) -> None:
    """Settles what each copy is made of, and which weights of the checkpoint it takes."""
    saved = start.state.identity.config.models if start.state else {}
    if not start.resumes:
        for name in [name for name in start.weights_of if saved[name].copy_of and not saved[name].trained]:
            if not _goes_on(name, config, start):
                del start.weights_of[name]
    for name in pipeline.specs:  # sources come first
        model = config.models[name]
        if not model.copy_of or model.lora.path:
            continue
        if _goes_on(name, config, start):
            if saved[name].mode == "lora" and saved[name].lora.layers and not saved[name].lora.path:
                pipeline.copy_adapters(name, saved[name])
        elif not model.from_base:
            _follow_source(name, config, pipeline, start)
        if not model.trained and (model.mode == "lora" or name in start.weights_of):
            model.export = False


def _goes_on(name: str, config: Config, start: Start) -> bool:
    """Whether a copy stays what it was in the checkpoint's run. A distilled student is no teacher, so that one does."""
    before = start.state.identity.config if start.state else None
    if not (before and name in before.models and name in config.models):
        return False
    if start.resumes or before.models[name].trained:
        return True
    return bool(before.pipeline.few_step) and not config.models[name].from_base


def _follow_source(name: str, config: Config, pipeline: Pipeline, start: Start) -> None:
    model = config.models[name]
    source = str(model.copy_of)
    while source not in start.weights_of and config.models[source].ema_of:
        source = str(config.models[source].ema_of)
    spec = pipeline.specs[source]
    has_adapters = isinstance(spec, LoraSpec)
    if source not in start.weights_of and not _takes_file(name, config, spec, start):
        return
    if model.mode == ("train" if has_adapters else "lora"):
        raise InputError(
            f"{name} starts as {source} does, from tuned weights, so it needs models.{name}.mode="
            f"{'lora' if has_adapters else 'train'}. Or export those weights, with export.merge_lora=true, and give "
            f"that as the path of {source}. To start it from the base, set models.{name}.from_base=true."
        )
    if has_adapters:
        pipeline.copy_adapters(name, config.models[source], spec)
    if source in start.weights_of:
        start.weights_of[name] = start.weights_of[source]


def _takes_file(name: str, config: Config, source: ModelSpec, start: Start) -> bool:
    """To distil a student further, its teacher must stay without the student's LoRA."""
    if not (isinstance(source, LoraSpec) and source.start):
        return False
    file = source.start.file
    if not config.pipeline.few_step:
        return True
    if file.distilled_from == "tuned" and not config.models[name].trained:
        raise InputError(
            f"{file.path} was distilled from a model with a LoRA. Give {name} that one, with models.{name}.mode=lora, "
            f"models.{name}.lora.frozen=true and models.{name}.lora.path, or use checkpoint.init_from."
        )
    if not file.distilled_from:
        start.warnings.append(
            f"{name} starts with the LoRA {file.path}. If that is distilled already, set models.{name}.from_base=true."
        )
    return not file.distilled_from
