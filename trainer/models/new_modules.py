"""Models that a `_target_` builds: new modules, those that load their own weights, and those with a `path`."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.errors import InputError
from trainer.fields import find
from trainer.models.conversions import ConvertedWeights, is_of_transformers
from trainer.models.float8 import decoded
from trainer.models.hub import Location
from trainer.models.pretrained import DiffusersSpec, LoadableSpec, TransformersSpec, stock_loading_lines
from trainer.models.settings import ModelConfig
from trainer.models.spec import EXTRA_STATE_FILE
from trainer.models.weights import MadeWeights, WeightFiles, Weights, read_entries
from trainer.redaction import HIDDEN, map_text, mask_credentials, mask_urls, redact, without_credentials
from trainer.seeding import derive_seed
from trainer.sharding.meta_device import seeded
from trainer.sharding.modules import EXTRA_STATE, Traits, canonical_names, unset_buffers

# torch's newer weight norm loads the names of the older one.
_OLD_WEIGHT_NORM = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}


def seeded_weights(construct: Callable[[], nn.Module], seed: int, name: str) -> dict[str, torch.Tensor]:
    """Every rank builds the same whole module and takes its rows, so the start is the same on any layout."""
    with seeded(derive_seed(seed, "init", name)):
        return _weights_of(construct())


def _weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict()
    return {key: state[key] for key in canonical_names(module).values() if isinstance(state[key], torch.Tensor)}


class RandomWeightsSpec(TransformersSpec):
    """The architecture, tokenizer and processor of a transformers model, whose weights are never read."""

    is_new = True

    @classmethod
    def like(cls, spec: TransformersSpec) -> "RandomWeightsSpec":
        return cls(spec.class_name, spec.location, spec._subfolder, None, spec.traits, spec._request)

    def is_pretrained(self) -> bool:
        return False

    def find_weights(self) -> Weights:
        assert self._request
        make = functools.partial(seeded_weights, self.construct, self._request.seed, self._request.name)
        return MadeWeights(make, self.stem, recipe=f"random {self.class_name}")


class TargetSpec(LoadableSpec):
    old_names = _OLD_WEIGHT_NORM

    def __init__(
        self, name: str, config: ModelConfig, seed: int, traits: Traits, location: Location | Path | None
    ) -> None:
        """`location` is a folder or a hub repository with the weights, or their one file."""
        self._public_arguments = without_credentials("args", config.args)
        self.shown_arguments = dict(self._public_arguments)
        """As an export writes them."""
        self._name, self._target, self._arguments = name, str(config._target_), config.args
        self.traits, self.is_new = traits, location is None
        self.origin = location.path if isinstance(location, Location) else str(location or self._target)
        self._location, self._seed, self._is_saved_whole = location, seed, config.mode == "train"
        try:
            self._empty: Any = self.build_empty()
        except InputError as error:
            message = str(error)
            raise InputError(message if message.startswith("models.") else f"models.{name}: {message}") from None

    def find_weights(self) -> Weights:
        stem = DiffusersSpec.stem if hasattr(self._empty, "save_config") else "model"
        if location := self._location:
            place = location if isinstance(location, Path) else location.fetch_weights("", stem, None)
            files = decoded(WeightFiles(place, stem))
            return ConvertedWeights(files, self._empty) if is_of_transformers(self._empty) else files
        # A checkpoint holds a trained module whole, so its start need not be the same bits on another machine.
        arguments = sorted((key, value) for key, value in self._public_arguments.items() if value != HIDDEN)
        recipe = f"{self._target} {arguments}" if self._is_saved_whole else None
        return MadeWeights(lambda: _weights_of(self.construct()), stem, recipe)

    def construct(self) -> nn.Module:
        return self._construct(self._seed)

    def _construct(self, seed: int) -> nn.Module:
        key, kind = f"models.{self._name}", find(f"models.{self._name}._target_", self._target)
        try:
            takes_config = getattr(kind, "config_class", None)  # transformers
            with seeded(derive_seed(seed, "init", self._name)):
                module = kind(takes_config(**self._arguments)) if takes_config else kind(**self._arguments)
        except (TypeError, ValueError, OSError, RuntimeError, KeyError, ImportError) as error:
            raise InputError(f"{key}: cannot build {self._target} from {key}.args: {error}") from None
        if not isinstance(module, nn.Module):
            raise InputError(f"{key}._target_={self._target} gives a {type(module).__name__}, not an nn.Module.")
        # `from_pretrained` turns on kernels from the hub. They are remote code, and fail on the meta device.
        for part in module.modules():
            if is_of_transformers(part) and getattr(part, "use_kernels", False):
                part.use_kernels = False  # type: ignore[assignment]
        return module

    def is_pretrained(self) -> bool:
        """A function may load weights in any way. If it does, another seed gives the same matrices."""
        if self._location:
            return True

        def corners(seed: int) -> list[torch.Tensor]:
            return [p.detach().flatten()[:64].clone() for p in self._construct(seed).parameters() if p.ndim > 1]

        pairs = zip(corners(self._seed), corners(self._seed + 1), strict=False)
        return any(torch.equal(first, second) and len(first.unique()) > 2 for first, second in pairs)

    def late_state(self, model: nn.Module) -> dict[str, Any]:
        if not self._location:
            return {}
        extra = [name for name in model.state_dict() if name.endswith(EXTRA_STATE)]
        state = {
            name: self.weights.read(name) for name in (*extra, *unset_buffers(model)) if name in self.weights.shapes
        }
        for file in [*self.weights.files, self.weights.files[0].with_name(EXTRA_STATE_FILE)]:
            if set(extra) - state.keys() and file.suffix != ".safetensors" and file.is_file():
                state |= {name: value for name, value in read_entries(file).items() if name in extra}
        return state

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        if hasattr(self._empty, "save_config"):
            self._empty.save_config(folder)
        elif is_of_transformers(self._empty):
            self._empty.config.architectures, self._empty.config.dtype = [type(self._empty).__name__], dtype
            self._empty.config.save_pretrained(folder)
        else:
            recipe = {"_target_": self._target, "args": self.shown_arguments}
            (folder / "config.json").write_text(json.dumps(recipe, indent=2))
            return
        self._hide_secrets(folder / "config.json")

    def _hide_secrets(self, file: Path) -> None:
        """A library's config keeps any argument. Those that it declares stay, since it cannot load without them."""
        saved = json.loads(file.read_text(encoding="utf-8"))
        declaring = type(self._empty.config) if is_of_transformers(self._empty) else type(self._empty)
        declared = inspect.signature(declaring.__init__).parameters
        written = map_text(saved, lambda text: mask_urls(mask_credentials(text)))
        for key, shown in self.shown_arguments.items():
            is_needed = key in declared and self._public_arguments[key] == self._arguments[key]
            if key in saved and shown != self._arguments[key] and not is_needed:
                written[key] = shown
        if "_name_or_path" in saved:
            written["_name_or_path"] = redact(str(saved["_name_or_path"]))
        if written != saved:
            file.write_text(json.dumps(written, indent=2) + "\n", encoding="utf-8")

    def loading_lines(self, variable: str, path: str) -> list[str]:
        kind = type(self._empty)
        if hasattr(kind, "save_config") or is_of_transformers(self._empty):
            return stock_loading_lines(kind.__module__, kind.__name__, variable, path)
        module, _, name = self._target.rpartition(".")
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.shown_arguments.items())
        is_base_file = isinstance(self._location, Path) and path == self.origin
        if is_base_file and not path.endswith(".safetensors"):
            loading = ["import torch", f"{variable}.load_state_dict(torch.load({path!r}))"]
        else:
            loading = self._safetensors_lines(variable, path if is_base_file else f"{path}/model.safetensors")
        return [loading[0], f"from {module} import {name}", f"{variable} = {name}({arguments})", *loading[1:]]

    def _safetensors_lines(self, variable: str, file: str) -> list[str]:
        """The first is an import."""
        has_objects = not all(isinstance(value, torch.Tensor) for value in self._empty.state_dict().values())
        unset = unset_buffers(self._empty)
        if not (has_objects or unset):
            return ["from safetensors.torch import load_model", f"load_model({variable}, {file!r})"]
        state, extra_file = f"{variable}_state", str(Path(file).with_name(EXTRA_STATE_FILE))
        lines = ["import safetensors.torch, torch", f"{state} = safetensors.torch.load_file({file!r})"]
        lines += [f"{state} |= torch.load({extra_file!r})"] * has_objects
        for name in unset:  # `load_state_dict` passes over them
            path, _, leaf = name.rpartition(".")
            lines.append(f"{variable}.get_submodule({path!r}).register_buffer({leaf!r}, {state}.get({name!r}))")
        return [*lines, f"{variable}.load_state_dict({state}, strict=False)"]
