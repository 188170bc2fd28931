"""One stock transformers model with its own processor, which the export keeps beside it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trainer.errors import InputError, suggest
from trainer.families.base import Adapters, Pipeline
from trainer.families.processing import replace_processor
from trainer.models.new_modules import RandomWeightsSpec
from trainer.models.pretrained import LoadableSpec, TransformersSpec, library_class

if TYPE_CHECKING:
    from trainer.config.schema import Config


class ModelWithProcessor(Pipeline):
    has_image_processor = True
    model_name: ClassVar[str]
    """Its key under `models`."""

    def __init__(self, config: "Config") -> None:
        if self.model_name not in config.models:
            raise InputError(f"This pipeline needs models.{self.model_name}.")
        super().__init__(config)
        spec = self.bases[self.model_name]
        if not isinstance(spec, TransformersSpec):
            raise InputError(f"models.{self.model_name}.path must be a transformers model.")
        self.spec = spec
        self.model: Any = spec.build_empty()
        """On the meta device."""
        self.processor = self._open_processor()

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        spec = super().base_spec(name, arguments)
        if name == self.model_name and self.config.pipeline.random_weights and isinstance(spec, TransformersSpec):
            return RandomWeightsSpec.like(spec)
        return spec

    def _open_processor(self) -> Any:
        auto, options = library_class("transformers", "AutoProcessor"), self.config.pipeline.processor_args
        try:
            processor = auto.from_pretrained(self.spec.folder, trust_remote_code=False, **options)
        except Exception as error:  # each part of a processor raises what it likes
            reason = " ".join(str(error).split())[:400]
            raise InputError(f"Cannot load the processor of {self.spec.origin}: {reason}") from None
        if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
            raise InputError(f"{self.spec.origin} needs a processor with a tokenizer and an image processor.")
        valid = {*processor.to_dict(), *processor.image_processor.to_dict(), "chat_template"}
        for key in options.keys() - valid:  # `from_pretrained` drops them without a word
            raise InputError(f"pipeline.processor_args: the processor has no '{key}'. {suggest(key, valid)}")
        return processor

    def config_files(self) -> dict[str, Path]:
        old_template = {f"{self.model_name}/{file.name}": file for file in self.spec.folder.glob("chat_template.json")}
        return super().config_files() | old_template

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        super().export_adapters(folder, adapters)
        if self.model_name in adapters:
            self.processor.save_pretrained(folder / f"{self.model_name}_lora")

    def finish_export(self, folder: Path) -> None:
        replace_processor(self.processor, folder / self.model_name)

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        lines = [super().how_to_load(folder, shown_as)]
        for name in [name for name in (self.model_name, f"{self.model_name}_lora") if (folder / name).is_dir()][:1]:
            path = str(Path(shown_as or folder, name))
            lines += ["from transformers import AutoProcessor", f"processor = AutoProcessor.from_pretrained({path!r})"]
        return "\n".join(lines)
