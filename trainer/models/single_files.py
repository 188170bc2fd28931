"""One model inside a single file, as ComfyUI keeps them: found by its names, and read one slice at a time."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from trainer.errors import InputError, some_of
from trainer.models.conversions import is_of_transformers
from trainer.models.float8 import decoded
from trainer.models.original_names import Layout, Original
from trainer.models.weights import SAFETENSORS, WeightFiles, Weights, WeightsView, copy_of_rows, refusal, refuse_unread
from trainer.sharding.modules import canonical_names
from trainer.storage.files import digest

_LEAST_SHARE = 0.1
"""A file with fewer of a model's names holds something else."""
_PASSED_OVER = re.compile(
    r"^(v_pred|ztsnr|edm_mean|edm_std|__index_timestep_zero__|scaled_fp8|spiece_model|text_projection)$"
    r"|^(decay|num_updates)$|^(model_ema|model_sampling|edm_vpred|denoiser|loss)\."
    r"|(^|\.)(position_ids|logit_scale|attn_mask|norm_final\.weight)$"
    r"|^transformer\.resblocks\.23\."  # Stable Diffusion 2 reads the layer before it
)
OF_TEXT_ENCODERS = ("cond_stage_model.", "conditioner.", "text_encoders.")
_OF_OTHER_MODELS = ("first_stage_model.", "vae.", *OF_TEXT_ENCODERS)
_USUAL_PREFIXES = ("model.diffusion_model.", *_OF_OTHER_MODELS)
_PROJECTION = "text_projection.weight"


def open_file(key: str, file: Path, *, sees_images: bool = False) -> Weights:
    if file.suffix == ".gguf":
        from trainer.models.gguf_file import GgufFile, WithVisionTower

        opened = GgufFile(file)
        return WithVisionTower(file) if sees_images and opened.architecture == "qwen2vl" else opened
    if file.suffix not in SAFETENSORS:
        raise InputError(
            f"{key}: {file} is not a .safetensors or .gguf file. Pickled .ckpt, .pt and .pth files are not read."
        )
    return decoded(WeightFiles(file, "model"))


class Place(NamedTuple):
    """Where in a file a model is."""

    layout: Layout
    prefix: str


def _without_ones(shape: Sequence[int]) -> list[int]:
    """GGUF drops such axes, and a 1x1 convolution may stand for a linear layer."""
    return [size for size in shape if size != 1]


def _shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _stored_shape(original: Original, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    return original.shape(shapes)[:: -1 if original.form == "transposed" else 1]


def find_model(file: Weights, model: nn.Module, layouts: list[Layout], foreign: Collection[str] = ()) -> Place | None:
    """The layout and the prefix under which most of its tensors are. A prefix with a `foreign` word is another's."""
    shapes = _shapes_of(model)
    fitting: Counter[tuple[int, str]] = Counter()
    named: Counter[tuple[int, str]] = Counter()
    stored: dict[tuple[int, str], set[str]] = defaultdict(set)
    for name, shape in file.shapes.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            prefix, rest = name[:start], name[start:]
            for index, layout in enumerate(layouts):
                if rest in layout and not any(word in prefix for word in foreign):
                    fits = _without_ones(shape) == _without_ones(_stored_shape(layout[rest], shapes))
                    stored[index, prefix].add(name)
                    named[index, prefix] += len(layout[rest].parts)
                    fitting[index, prefix] += len(layout[rest].parts) * fits
    scores = {
        place: (fitting[place], count, place[1].startswith(_USUAL_PREFIXES))  # files have leftover copies elsewhere
        for place, count in named.items()
        if count >= _LEAST_SHARE * len(shapes)
    }
    if not scores:
        return None
    best = sorted(place for place, score in scores.items() if score == max(scores.values()))
    index, prefix = best[0]
    if copies := [place for place in best if stored[place].isdisjoint(stored[index, prefix])]:
        raise InputError(
            f"{file.files[0]} holds a {type(model).__name__} several times, under {prefix!r} and {copies[0][1]!r}. "
            "Save the one that you want in a file of its own."
        )
    return Place(layouts[index], prefix)


class Misfit(InputError):
    """The file holds such a model, but of another size or kind."""


class _Source(NamedTuple):
    stored: str
    original: Original
    shape: tuple[int, ...]
    """Of all the original's parts together."""
    first_row: int


class SingleFileWeights(WeightsView):
    """Under the model's own names. Creating it checks that the file holds this model, whole and with nothing added.

    The file may lack the tensors whose names start with one of `optional`. With a `dtype`, all are rounded to that.
    """

    def __init__(
        self,
        file: Weights,
        model: nn.Module,
        place: Place,
        optional: tuple[str, ...] = (),
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(file)
        self.place, self._dtype, self.decoding = place, dtype, ""
        self._sources: dict[str, _Source] = {}
        shapes, canonical = _shapes_of(model), canonical_names(model)
        found = {place.prefix + name: each for name, each in place.layout.items() if place.prefix + name in file.shapes}
        for stored, original in found.items():
            first_row = 0
            for part in original.parts:
                self._sources.setdefault(canonical[part], _Source(stored, original, original.shape(shapes), first_row))
                first_row += math.prod(shapes[part][:1])
        missing = [name for name, _ in model.named_parameters() if name not in self._sources]
        self.made_up = [name for name in missing if name.startswith(optional)]
        self.shapes = {name: shape for name, shape in shapes.items() if name in self._sources or name in self.made_up}
        self.stored_names = {name: name for name in self.shapes}
        self.part = f" {place.prefix} {dtype} {digest(str(self.shapes))}"
        unread = self._unread(model, found)
        self._check_meaning(found, unread)
        self._check_fit(model, found, set(missing) - set(self.made_up), unread)

    def _unread(self, model: nn.Module, found: Collection[str]) -> set[str]:
        """The other tensors that are of this model. A text encoder's file may also hold a head, or another tower."""
        prefix, own_roots = self.place.prefix, {name.partition(".")[0] for name in self.place.layout}
        names = [
            name.removeprefix(prefix) for name in self.base.shapes if name.startswith(prefix) and name not in found
        ]
        if is_of_transformers(model):
            names = [name for name in names if name.partition(".")[0] in own_roots or "scale" in name]
        return {
            prefix + name for name in names if not _PASSED_OVER.search(name) and not name.startswith(_OF_OTHER_MODELS)
        }

    def _check_meaning(self, found: Layout, unread: set[str]) -> None:
        for name in found:
            if name.endswith("weight") and not self.base.dtype(name).is_floating_point:
                raise refusal(self.files[0], f"the {self.base.dtype(name)} of {name}")
        refuse_unread(self.base, found, self.base.shapes.keys() - unread)

    def _check_fit(self, model: nn.Module, found: Layout, missing: set[str], unread: set[str]) -> None:
        shapes, faults = _shapes_of(model), []
        for name, original in found.items():
            stored, wanted = self.base.shapes[name], _stored_shape(original, shapes)
            if _without_ones(stored) != _without_ones(wanted):
                faults.append(f"{name} has the shape {list(stored)}, not {list(wanted)}")
                break
        if lacking := [name for name, original in self.place.layout.items() if missing.intersection(original.parts)]:
            faults.append(f"it lacks {some_of(lacking, 3)}")
        if unread:
            faults.append(f"it also holds {some_of(sorted(unread), 3)}")
        if faults:
            raise Misfit(
                f"{self.files[0]} holds a {type(model).__name__} of another size or kind: {'; '.join(faults)}."
            )

    def notices(self) -> list[str]:
        lines = []
        if unused := [name for name in self.made_up if name != _PROJECTION]:
            lines += [f"{self.files[0]} lacks {some_of(unused, 2)}. Those are not used, and an export has zeros."]
        if "clip_l" in self.place.prefix and _PROJECTION in self.shapes:
            projection = self.read(_PROJECTION).float()
            if not torch.equal(projection, torch.eye(*projection.shape)):
                lines += [f"The projection of CLIP-L in {self.files[0]} is applied here, and diffusers ignores it."]
        return lines

    def check_unread(self, read: Collection[str], harmless: Collection[str]) -> None:
        """That was done when this was created."""

    def dtype(self, name: str) -> torch.dtype:
        stored = self.base.dtype(self._sources[name].stored) if name in self._sources else torch.bfloat16
        return self._dtype if self._dtype and stored.is_floating_point else stored

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        shape = self.shapes[name]
        if name not in self._sources:
            return copy_of_rows(_made_up(name, shape), rows).to(self.dtype(name))
        stored, original, joined, offset = self._sources[name]
        if not shape:
            return self.base.read(stored).reshape(()).to(self.dtype(name))
        own_rows = range(shape[0])[rows or slice(None)]
        stored_rows = slice(offset + own_rows.start, offset + own_rows.start + len(own_rows))
        if original.form in ("swapped", "transposed") or self.base.shapes[stored][:1] != joined[:1]:
            tensor = copy_of_rows(original.from_file(self.base.read(stored)).reshape(joined), stored_rows)
        else:
            tensor = self.base.read(stored, stored_rows).reshape(len(own_rows), *shape[1:])
        return tensor.to(self.dtype(name))

    def fingerprint(self) -> str:
        """That of a folder with the same weights, unless decoding all of them would be slow."""
        if self.base.decoding and not self._dtype:
            return digest(self.base.fingerprint() + self.part)
        return Weights.fingerprint(self)


def _made_up(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """A projection that is left out changes nothing. The other optional tensors are never used."""
    return torch.eye(*shape) if name == _PROJECTION else torch.zeros((), dtype=torch.bfloat16).expand(shape)
