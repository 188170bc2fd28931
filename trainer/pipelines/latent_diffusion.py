"""What all latent diffusion families share: a diffusers folder, an autoencoder, tokenizers and a sampler."""

import inspect
import shutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from trainer.composite import Composite
from trainer.config.schema import Config
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.models.spec import Traits
from trainer.models.weights import file_patterns, read_json
from trainer.pipelines.base import Pipeline
from trainer.pipelines.components import SPECS, PretrainedSpec, library_class
from trainer.pipelines.hub import Location
from trainer.seeding import Draws

VAE_TRAITS = Traits(block_classes=("ResnetBlock2D",), methods=("encode", "decode"), overflows_in_fp16=True)
CLIP_TRAITS = Traits(block_classes=("CLIPEncoderLayer",))


class LatentDiffusion(Pipeline):
    stock_class: ClassVar[str]
    denoiser: ClassVar[str]
    text_encoders: ClassVar[tuple[str, ...]]
    traits: ClassVar[dict[str, Traits]]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._location = Location("pipeline.path", self.path(), config.pipeline.revision)
        index_file = self._location.root / "model_index.json"
        if not index_file.is_file():
            raise InputError(f"pipeline.path: {self.path()} is not a diffusers pipeline: it has no model_index.json.")
        index = read_json(index_file)
        if index.get("_class_name") != self.stock_class:
            raise InputError(f"pipeline.path: {self.path()} is a {index.get('_class_name')}, not a {self.stock_class}.")
        self._components = {name: entry for name, entry in index.items() if isinstance(entry, list) and entry[0]}
        specs = {name: self._spec(name) for name in config.models}
        self.specs = dict(specs)
        self.model_configs = {name: spec.config for name, spec in specs.items()}
        self.tokenizers = {name: self.load(name.replace("text_encoder", "tokenizer")) for name in self.text_encoders}
        self.scheduler = self.load("scheduler")
        # Fetched now, so that an export at the end of a long run needs no network.
        for name in self._other_components():
            if (self._location.root / name / "config.json").is_file():
                self._location.fetch_weights(name, "model", None)
        self._vae = self.model_configs["vae"]
        self.downscale = 2 ** (len(self._vae["block_out_channels"]) - 1)
        if config.data.resolution % self.size_multiple:
            raise InputError(f"data.resolution={config.data.resolution} must be a multiple of {self.size_multiple}.")

    def path(self) -> str:
        if not self.config.pipeline.path:
            raise InputError("pipeline.path is not set.")
        return self.config.pipeline.path

    @property
    def size_multiple(self) -> int:
        return self.downscale

    def load(self, component: str) -> Any:
        kind = library_class(*self._entry(component))
        try:
            return kind.from_pretrained(self._location.root / component)
        except (OSError, ValueError) as error:
            raise InputError(f"pipeline.path: cannot load the {component} of {self.path()}: {error}") from None

    def _entry(self, component: str) -> list[str]:
        if component not in self._components:
            raise InputError(f"pipeline.path: {self.path()} has no {component}.")
        return self._components[component]

    def _spec(self, name: str) -> PretrainedSpec:
        library, class_name = self._entry(name)
        library_class(library, class_name)
        replacement = self.config.models[name].path
        if not replacement:
            return SPECS[library](class_name, self._location, name, self.config.pipeline.variant, self.traits[name])
        # The model's own folder, or a pipeline to take it from.
        location = Location(f"models.{name}.path", replacement)
        subfolder = name if (location.root / name / "config.json").is_file() else ""
        spec = SPECS[library](class_name, location, subfolder, None, self.traits[name])
        held = spec.config.get("_class_name") or (spec.config.get("architectures") or [class_name])[0]
        if held != class_name:
            raise InputError(f"models.{name}.path: {replacement} holds a {held}, not a {class_name}.")
        return spec

    def _other_components(self) -> list[str]:
        return [name for name in self._components if name not in self.specs]

    def export_shared_files(self, folder: Path) -> None:
        root = self._location.root
        shutil.copyfile(root / "model_index.json", folder / "model_index.json")
        for name in self._other_components():
            (folder / name).mkdir()
            for file in (root / name).glob("*.*"):
                shutil.copyfile(file, folder / name / file.name)
            # The export loads without `variant=`, so a component that has only a variant takes the plain name.
            plain = folder / name / file_patterns("model", None)[0]
            for variant in (folder / name).glob(file_patterns("model", "*")[0]):
                variant.unlink() if plain.exists() else variant.rename(plain)

    def how_to_load(self, folder: Path) -> str:
        return f"from diffusers import {self.stock_class}\npipe = {self.stock_class}.from_pretrained({str(folder)!r})"

    # The autoencoder

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self._vae.get("latent_channels", 4), height // self.downscale, width // self.downscale

    def encode_images(self, models: Composite, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and standard deviation of the latents, unscaled."""
        distribution = models["vae"].encode(pixels).latent_dist
        return distribution.mean.float(), (0.5 * distribution.logvar.float()).exp()

    def decode_latents(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        return models["vae"].decode(unscaled).sample.float()

    def scale_latents(self, unscaled: torch.Tensor) -> torch.Tensor:
        return (unscaled - (self._vae.get("shift_factor") or 0.0)) * self._vae.get("scaling_factor", 0.18215)

    def unscale_latents(self, latents: torch.Tensor) -> torch.Tensor:
        return latents / self._vae.get("scaling_factor", 0.18215) + (self._vae.get("shift_factor") or 0.0)

    # Prompts

    def token_limit(self, encoder: str) -> int:
        return min(self.tokenizers[encoder].model_max_length, self.model_configs[encoder]["max_position_embeddings"])

    def tokenize(self, caption: str) -> Batch:
        tokens = {}
        for encoder, tokenizer in self.tokenizers.items():
            ids = tokenizer(caption, padding="max_length", truncation=True, max_length=self.token_limit(encoder))
            tokens[f"{encoder}_ids"] = torch.tensor(ids.input_ids)
        return tokens

    @abstractmethod
    def encode_prompts(self, models: Composite, batch: Batch) -> Batch:
        """What the denoiser is conditioned on."""

    # Noise

    @abstractmethod
    def draw_noise_level(self, draws: Draws, min_snr_gamma: float | None) -> Batch:
        """`timestep` and `loss_weight`, and how the latents and the noise mix into the denoiser's input
        (`input_mix`) and its target (`target_mix`), as pairs of factors."""

    @abstractmethod
    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch
    ) -> torch.Tensor: ...

    def generate(self, models: Composite, prompts: Sequence[str], seeds: Sequence[int]) -> torch.Tensor:
        """The pictures that the stock pipeline makes from `torch.Generator().manual_seed(seed)`.

        The scheduler runs on the host, so the result does not depend on the device.
        """
        options, side = self.config.sample, self.config.data.resolution

        def conditioning(texts: Sequence[str]) -> Batch:
            rows = [self.tokenize(text) for text in texts]
            return self.encode_prompts(
                models, {k: models.to_device(torch.stack([r[k] for r in rows])) for k in rows[0]}
            )

        guided = options.guidance > 1
        encoded = conditioning([*[""] * len(prompts), *prompts] if guided else prompts)
        scheduler = type(self.scheduler).from_config(self.scheduler.config)
        scheduler.set_timesteps(options.steps)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        step_options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        latents = torch.stack([torch.randn(self.latent_shape(side, side), generator=g) for g in generators])
        latents = latents * scheduler.init_noise_sigma
        for timestep in scheduler.timesteps:
            noisy = scheduler.scale_model_input(torch.cat([latents] * (1 + guided)), timestep)
            timesteps = models.to_device(timestep.repeat(len(noisy)))
            prediction = models.to_host(self.denoise(models, models.to_device(noisy), timesteps, encoded))
            if guided:
                plain, prompted = prediction.chunk(2)
                prediction = plain + options.guidance * (prompted - plain)
            latents = scheduler.step(prediction, timestep, latents, **step_options).prev_sample
        return models.to_host(self.decode_latents(models, models.to_device(self.unscale_latents(latents))))
