"""A stock image-text-to-text model, with its processor and chat template."""

import inspect
from typing import TYPE_CHECKING

from trainer.data.sources.messages import BadRow
from trainer.errors import InputError
from trainer.families.chat_encoder import ChatEncoder
from trainer.families.with_processor import ModelWithProcessor
from trainer.models.weights import read_json

if TYPE_CHECKING:
    from trainer.config.schema import Config


class ChatModel(ModelWithProcessor):
    description = "an image-text-to-text model, such as pipeline=chat"
    model_name = "vlm"
    options = ("processor_args",)

    def __init__(self, config: "Config") -> None:
        super().__init__(config)
        origin, inputs = self.spec.origin, inspect.signature(self.model.forward).parameters
        if self.model.config.is_encoder_decoder or "logits_to_keep" not in inputs or "cross_attention_mask" in inputs:
            raise InputError(f"{origin} is a {type(self.model).__name__}, not a decoder that reads images as tokens.")
        if not self.processor.chat_template:
            raise InputError(f"{origin} has no chat template. Set pipeline.processor_args.chat_template.")
        try:
            self.encoder = ChatEncoder(self.processor)
            self._ends_answers = self.encoder.template.ends_answers()
        except (BadRow, ValueError, TypeError, KeyError) as error:
            raise InputError(f"The processor of {origin} cannot encode a simple conversation: {error}") from None
        self.context_length: int | None = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        file = self.spec.folder / "generation_config.json"  # a model that is built from its config has not read it
        stated, tokenizer = read_json(file) if file.is_file() else {}, self.processor.tokenizer
        self.stop_tokens = {key: stated.get(key, getattr(tokenizer, key)) for key in ("eos_token_id", "pad_token_id")}

    def warnings(self) -> list[str]:
        endless = (
            "The chat template puts no end token after an answer, so the model does not learn to stop. "
            "Give it one in pipeline.processor_args.chat_template."
        )
        return [*super().warnings(), *[endless] * (not self._ends_answers)]


class TinyChatModel(ChatModel):
    bundled_models = ("vlm",)
    real_command = "+experiment=vlm_chat pipeline=chat data.path=<file of conversations>"
