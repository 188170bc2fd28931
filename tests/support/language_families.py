"""A tiny random pipeline of each family whose text encoder is a language model, with the stock pipeline as oracle."""

import contextlib
import json
import math
from pathlib import Path
from typing import ClassVar
from unittest import mock

import diffusers
import torch
import transformers
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch.nn.functional import mse_loss

from tests.support import reference, tiny

PROMPT_TOKENS = 48
"""More than the 32 that Z-Image rounds a caption to."""
EXAMPLE = Path(__file__).parents[2] / "examples" / "krea2"
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
_VOCABULARY = [*_SPECIAL, "?", "\n", "user", "assistant", "think", *tiny.WORDS]
_CHAT = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>assistant{% if not enable_thinking %} think{% endif %}"


def _tokenizer():
    """Words, marks and newlines are a token each, which gives the stock system prompts their real length."""
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_VOCABULARY)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w ]"), "removed", invert=True)
    words.add_special_tokens(_SPECIAL)
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=_SPECIAL[0], chat_template=_CHAT, model_input_names=names
    )


def _text(layers, **rope):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    options = {"vocab_size": len(_VOCABULARY), "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
    rope = {"rope_type": "default", "rope_theta": 100.0, **rope}
    return {**sizes, **options, "head_dim": 8, "num_hidden_layers": layers, "rope_parameters": rope}


def _multimodal(kind, layers, **vision):
    vision |= {"depth": 2, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    text = _text(layers, mrope_section=[2, 1, 1])
    config = kind.config_class(text_config=text, vision_config=vision | {"patch_size": 2}, image_token_id=5)
    return kind(config)


def _video_vae():
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.8, 1.2, 2.0]}
    return diffusers.AutoencoderKLQwenImage(4, 4, [1, 2], 1, temperal_downsample=[True], **statistics)


def _scheduler(**options):
    return diffusers.FlowMatchEulerDiscreteScheduler(**{"use_dynamic_shifting": True} | options)


class _Predicted(Exception):
    pass


class Family:
    """`kind` is the stock class. Latents go to it as `packed` gives them."""

    unguided: ClassVar = {"guidance_scale": 0.0}
    guided: ClassVar = {"guidance_scale": 4.0}
    trained = ("text_encoder", "transformer")

    def save(self, folder, **options):
        torch.manual_seed(0)
        pipe = self.build(**options)
        for parameter in pipe.transformer.parameters():
            if not parameter.any():  # such as a learned padding token, which should make a difference
                torch.nn.init.normal_(parameter, std=0.2)
        pipe.save_pretrained(folder)
        return folder

    def load(self, folder, trained=()):
        return reference.load(folder, trained, self.kind)

    def call(self, pipe, prompt, size, source, **options):
        """The stock `__call__`, with gradients."""
        options |= {"width": size[0], "height": size[1], "max_sequence_length": PROMPT_TOKENS}
        return type(pipe).__call__.__wrapped__(pipe, prompt=prompt, **options)

    @torch.no_grad()
    def draw(self, pipe, prompt, size=(tiny.SIDE, tiny.SIDE), source=None, seed=0, negative=None):
        options = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(seed), **self.guided}
        options |= self.negative(pipe, negative) if negative else {}
        return self.call(pipe, prompt, size, source, **options).images[0]

    def negative(self, pipe, prompt):
        return {"negative_prompt": prompt}

    def predict(self, pipe, noisy, timestep, prompt, size, source=None):
        """What the stock pipeline hands its scheduler for one sample, which has no padding."""

        def set_timesteps(num_inference_steps=None, device=None, sigmas=None, mu=None):
            pipe.scheduler.timesteps = timestep[None]

        def step(prediction, *args, **kwargs):
            raise _Predicted(prediction)

        with mock.patch.multiple(pipe.scheduler, set_timesteps=set_timesteps, step=step):
            try:
                self.call(pipe, prompt, size, source, latents=self.given(pipe, noisy[None]), **self.unguided)
            except _Predicted as predicted:
                return predicted.args[0]

    def packed(self, pipe, latents):
        return pipe._pack_latents(latents, *latents.shape)

    def given(self, pipe, latents):
        return self.packed(pipe, latents)

    def latents(self, pipe, pixels, positions):
        posterior, config = pipe.vae.encode(pixels[:, :, None]).latent_dist, pipe.vae.config
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (config.latents_mean, config.latents_std))
        return (_sampled(posterior.mean[:, :, 0], posterior.std[:, :, 0], positions) - mean) / std

    def shift(self):
        return math.exp(calculate_shift(4))

    def loss(self, pipe, pixels, captions, positions, sources):
        latents = self.latents(pipe, pixels, positions)
        noise = reference.normal(positions, "noise", latents.shape[1:])
        level, shift = reference.normal(positions, "timestep", ()).sigmoid(), self.shift()
        sigma = shift * level / (1 + (shift - 1) * level)
        rows = zip(torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1)), 1000 * sigma, captions, sources, strict=True)
        predictions = [self.predict(pipe, *row[:3], pixels.shape[2:], row[3]) for row in rows]
        return mse_loss(torch.cat(predictions), self.packed(pipe, noise - latents))


def _sampled(mean, std, positions):
    return mean + std * reference.normal(positions, "latent", mean.shape[1:])


class QwenImage(Family):
    kind = diffusers.QwenImagePipeline
    unguided: ClassVar = {"true_cfg_scale": 1.0}
    guided: ClassVar = {"true_cfg_scale": 4.0, "negative_prompt": ""}

    def parts(self, **options):
        sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
        return {
            "transformer": diffusers.QwenImageTransformer2DModel(2, 16, 4, joint_attention_dim=16, **sizes, **options),
            "text_encoder": _multimodal(
                transformers.Qwen2_5_VLForConditionalGeneration, 2, window_size=8, fullatt_block_indexes=[1]
            ),
            "scheduler": _scheduler(shift_terminal=0.02),
            "vae": _video_vae(),
            "tokenizer": _tokenizer(),
        }

    def build(self):
        return self.kind(**self.parts())


class QwenImageEdit(QwenImage):
    kind = diffusers.QwenImageEditPlusPipeline

    def build(self):
        return self.kind(**self.parts(zero_cond_t=True), processor=None)

    def save(self, folder):
        super().save(folder)
        transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=160).save_pretrained(
            folder / "processor"
        )
        index = json.loads((folder / "model_index.json").read_text())
        (folder / "model_index.json").write_text(
            json.dumps(index | {"processor": ["transformers", "Qwen2VLProcessor"]})
        )
        return folder

    def load(self, folder, trained=()):
        """The processor is made without its part for video, which needs torchvision."""
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor")
        with mock.patch.object(transformers.Qwen2VLProcessor, "check_argument_for_proper_class"):
            processor = transformers.Qwen2VLProcessor(images, _tokenizer(), None)
        load = self.kind.from_pretrained
        with mock.patch.object(self.kind, "from_pretrained", lambda *a, **k: load(*a, processor=processor, **k)):
            return super().load(folder, trained)

    def call(self, pipe, prompt, size, source, **options):
        def with_token_types(encoder, args, inputs):
            """The stock pipeline drops this output of its processor (huggingface/diffusers#14194)."""
            types = pipe.processor.create_mm_token_type_ids(inputs["input_ids"].tolist())
            return args, inputs | {"mm_token_type_ids": torch.tensor(types)}

        hook = pipe.text_encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)
        with hook, self._tiny_sources(source.size):
            return super().call(pipe, prompt, size, source, image=source, **options)

    @contextlib.contextmanager
    def _tiny_sources(self, size):
        """The stock pipeline scales a source to a megapixel, for a model that is trained at that size."""
        stock = pipeline_qwenimage_edit_plus.calculate_dimensions

        def dimensions(area, ratio):
            return size if area == pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE else stock(area, ratio)

        with mock.patch.object(pipeline_qwenimage_edit_plus, "calculate_dimensions", dimensions):
            yield


class Flux2Klein(Family):
    kind = diffusers.Flux2KleinPipeline
    unguided: ClassVar = {"guidance_scale": 1.0}

    def build(self, is_distilled=False):
        sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
        transformer = diffusers.Flux2Transformer2DModel(
            in_channels=16, joint_attention_dim=48, axes_dims_rope=(2, 2, 2, 2), guidance_embeds=False, **sizes
        )
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
        vae = diffusers.AutoencoderKLFlux2(
            block_out_channels=(4, 8), layers_per_block=1, latent_channels=4, norm_num_groups=2, **blocks
        )
        vae.bn.running_mean.normal_(std=0.3)
        vae.bn.running_var.uniform_(0.5, 2)
        text = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_text(28), tie_word_embeddings=True))
        return self.kind(_scheduler(), vae, text, _tokenizer(), transformer, is_distilled)

    def negative(self, pipe, prompt):
        return {"negative_prompt_embeds": pipe.encode_prompt(prompt, max_sequence_length=PROMPT_TOKENS)[0]}

    def packed(self, pipe, latents):
        return pipe._pack_latents(latents)

    def given(self, pipe, latents):
        return latents

    def latents(self, pipe, pixels, positions):
        posterior, norm = pipe.vae.encode(pixels).latent_dist, pipe.vae.bn.eval()
        return norm(_sampled(*map(pipe._patchify_latents, (posterior.mean, posterior.std)), positions))

    def shift(self):
        return math.exp(compute_empirical_mu(4, 50))


class ZImage(Family):
    kind = diffusers.ZImagePipeline

    def build(self):
        sizes = {"dim": 16, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16}
        transformer = diffusers.ZImageTransformer2DModel(in_channels=4, axes_dims=[4, 2, 2], **sizes)
        text = transformers.Qwen3Model(transformers.Qwen3Config(**_text(3)))
        scheduler = _scheduler(use_dynamic_shifting=False, shift=3.0)
        return self.kind(scheduler, tiny.tiny_vae(shift_factor=0.1), text, _tokenizer(), transformer)

    def packed(self, pipe, latents):
        return latents

    def latents(self, pipe, pixels, positions):
        posterior, config = pipe.vae.encode(pixels).latent_dist, pipe.vae.config
        return (_sampled(posterior.mean, posterior.std, positions) - config.shift_factor) * config.scaling_factor

    def shift(self):
        return 3.0


class Krea2(Family):
    kind = diffusers.Krea2Pipeline

    def build(self, is_distilled=False):
        sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
        sizes |= {"intermediate_size": 8, "timestep_embed_dim": 8, "axes_dims_rope": (2, 2, 4)}
        text = {"text_hidden_dim": 16, "num_text_layers": 2, "text_intermediate_size": 8}
        text |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2}
        text |= {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
        transformer = diffusers.Krea2Transformer2DModel(16, **sizes, **text)
        encoder = _multimodal(transformers.Qwen3VLModel, 3, deepstack_visual_indexes=[0], num_position_embeddings=4)
        return self.kind(_scheduler(), _video_vae(), encoder, _tokenizer(), transformer, (1, 2), is_distilled)


FAMILIES = {
    "qwen_image": QwenImage(),
    "qwen_image_edit": QwenImageEdit(),
    "flux2_klein": Flux2Klein(),
    "z_image": ZImage(),
    "krea2": Krea2(),
}
