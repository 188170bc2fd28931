"""The same plans through `FullyShardedDataParallel`.

It flattens each unit and cuts the flat tensor anywhere. Checkpoints hold rows of named tensors, so this engine
converts between the two, one tensor at a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from trainer.errors import InputError, RunError
from trainer.sharding.composite import Composite
from trainer.sharding.engine import Engine, LiveState, SavedState, SavedTensors
from trainer.sharding.modules import WeightSource, move_buffers
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.replicas import homes_of
from trainer.sharding.stand_in import Place
from trainer.sharding.transforms import transform


@dataclass(frozen=True)
class _Piece:
    """This rank's part of one of a model's own parameters. It may be empty."""

    shape: torch.Size
    saved: bool
    holder: nn.Parameter
    """What the optimizer steps: the part itself or, without `use_orig_params`, the unit's whole flat shard."""
    in_holder: slice
    in_parameter: slice


class Fsdp1Engine(Engine):
    def adapt(self, plan: ModelPlan) -> ModelPlan:
        """A flat tensor has one dtype."""
        return replace(plan, uncast=(), fp32_modules=())

    def check(self, root: Composite, plans: Mapping[str, ModelPlan]) -> None:
        for name, plan in plans.items():
            if plan.written:
                raise InputError(
                    f"A forward pass writes to parameters of {name}, which FSDP1 would lose. Use fsdp.engine=fsdp2."
                )
        for name, plan in plans.items() if not self.config.use_orig_params else ():
            for path, members in _unit_members(root[name], plan).items():
                if len({parameter.requires_grad for parameter in members.values()}) > 1:
                    raise InputError(
                        f"The unit {'.'.join(filter(None, [name, path]))} has both frozen and trained parameters, "
                        "which needs fsdp.use_orig_params=true."
                    )

    def _saved_tensors(self) -> SavedTensors:
        return _SavedRows(self)

    def _shard(self, readers: Mapping[str, WeightSource]) -> None:
        self.pieces: dict[str, dict[str, _Piece]] = {}
        self._flat: dict[str, list[nn.Parameter]] = {}
        for name, plan in self.plans.items():
            self._shard_model(self.root[name], plan, readers.get(name))
        self._wrapped = self._wrap(self.root, None)

    def _shard_model(self, model: nn.Module, plan: ModelPlan, reader: WeightSource | None) -> None:
        transform(self.root, plan, self.state)
        if plan.trained and self.world.device.type == "cpu":
            _guard_group_norms(model)
        move_buffers(model, self.world.device)
        self.pieces[plan.name], self._flat[plan.name] = {}, []
        homes = homes_of(model)
        for path, members in _unit_members(model, plan).items():
            # A flat tensor has one dtype, so the base of an adapter is kept as master weights too.
            for name, parameter in members.items():
                value = torch.empty(parameter.shape, dtype=TORCH_DTYPES[plan.dtypes.storage], device=self.world.device)
                value = value.copy_(reader.read(name)) if reader else value.zero_()
                torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
            described = {name: (p.shape, self.saved.is_saved(plan.name, name)) for name, p in members.items()}
            self._watch_calls(model.get_submodule(path), [place for p in members.values() for place in homes[p]])
            unit = self._wrap(model.get_submodule(path), plan)
            self.root.set_submodule(".".join(filter(None, [plan.name, path])), unit)
            if members:
                self._record(plan.name, path, unit._flat_param, described)

    def _watch_calls(self, unit: nn.Module, places: list[Place]) -> None:
        """For each call, FSDP1 makes new views of the flat tensor, which become plain attributes."""
        attributes = {id(module._parameters): vars(module) for module in unit.modules()}
        tables, names, watches = [attributes[id(table)] for table, _ in places], [name for _, name in places], []
        unit.register_forward_pre_hook(lambda *_: watches.append(self.state.watch(tables, names)))
        unit.register_forward_hook(lambda *_: self.state.close(watches.pop()))

    def _wrap(self, module: nn.Module, plan: ModelPlan | None) -> FullyShardedDataParallel:
        options: dict[str, Any] = {"device_id": self.world.device, "use_orig_params": self.config.use_orig_params}
        precision = MixedPrecision(cast_root_forward_inputs=False)
        if plan:
            precision.param_dtype = TORCH_DTYPES[plan.dtypes.compute]
            precision.reduce_dtype = TORCH_DTYPES[plan.dtypes.reduce]
            if plan.shards == 1:
                options["sharding_strategy"] = ShardingStrategy.NO_SHARD
            elif plan.shards < self.world.dims.device_count:
                mesh = self.world.dims.mesh(plan.shards)
                options["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
                options["process_group"] = mesh.get_group("shard"), mesh.get_group("replicate")
            elif not plan.reshards_after_forward:
                options["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
        return FullyShardedDataParallel(module, mixed_precision=precision, **options)

    def _record(self, model: str, path: str, flat: Any, described: dict[str, tuple[torch.Size, bool]]) -> None:
        self._flat[model].append(flat)
        for index, (leaf, info) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
            name = ".".join(filter(None, [path, leaf]))
            count, start = info.numel_in_shard or 0, info.intra_param_start_idx or 0
            holder = flat._params[index] if self.config.use_orig_params else flat
            offset = 0 if self.config.use_orig_params else info.offset_in_shard or 0
            parts = slice(offset, offset + count), slice(start, start + count)
            self.pieces[model][name] = _Piece(*described[name], holder, *parts)

    def run(self, *arguments: Any) -> Any:
        return self._wrapped(*arguments)

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        if self.root.averages:  # they take no backward pass, so they would stay gathered while their shards move
            self.end_inference()
        for model, flats in self._flat.items():
            # FSDP1 watches only a unit's first call for gradients, and leaves those of a later one unreduced.
            if any(flat.grad is not None and flat.grad.dtype != flat.dtype for flat in flats):
                raise RunError(
                    f"FSDP1 lost gradients of {model}, which was called twice and whose first result is not in the "
                    "loss. Make that call under torch.no_grad(), or use fsdp.engine=fsdp2."
                )

    def end_inference(self) -> None:
        if not self._wrapped._is_root:  # the first pass sets it, and allocates what is asked about below
            return
        for unit in FullyShardedDataParallel.fsdp_modules(self._wrapped):
            # Under SHARD_GRAD_OP a unit looks sharded after its forward pass, but keeps and reuses the gathered copy.
            if (handle := unit._handle) and handle.uses_sharded_strategy and not handle.needs_unshard():
                _reshard(unit, handle, free_unsharded_flat_param=True)

    def parameters(self, model: str) -> dict[str, nn.Parameter]:
        first_names = {piece.holder: name for name, piece in self.pieces[model].items()}
        return {name: holder for holder, name in first_names.items()}

    def trained_names(self, model: str) -> list[str]:
        return [name for name, piece in self.pieces[model].items() if piece.holder.requires_grad]

    def clamp(self, model: str, name: str, least: float, most: float) -> None:
        piece = self.pieces[model][name]
        piece.holder.detach().view(-1)[piece.in_holder].clamp_(least, most)

    def has_gradients(self, model: str) -> bool:
        return any(flat.grad is not None for flat in self._flat[model])

    def zero_gradients(self) -> None:
        self.root.zero_grad()
        for flat in (flat for flats in self._flat.values() for flat in flats):
            flat.grad = None


class _SavedRows(SavedTensors):
    _engine: Fsdp1Engine

    def _to_rows(self, model: str, piece: _Piece, held: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """`held` is shaped like the piece's holder."""
        mesh = self._engine.world.dims.mesh(self._engine.plans[model].shards)
        whole = torch.zeros(piece.shape.numel(), dtype=dtype, device=self._engine.world.device)
        if held is not None:
            whole[piece.in_parameter] = held.detach().reshape(-1)[piece.in_holder]
        dist.all_reduce(whole, group=mesh.get_group("shard"))
        placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
        return distribute_tensor(whole.view(piece.shape), mesh, placements, src_data_rank=None).clone()

    @staticmethod
    def _from_rows(piece: _Piece, rows: torch.Tensor, held: torch.Tensor) -> None:
        held.detach().view(-1)[piece.in_holder] = cast(DTensor, rows).full_tensor().reshape(-1)[piece.in_parameter]

    def weights(self, model: str) -> dict[str, torch.Tensor]:
        pieces = self._engine.pieces[model].items()
        return {name: self._to_rows(model, p, p.holder, p.holder.dtype) for name, p in pieces if p.saved}

    def set_weights(self, model: str, weights: dict[str, torch.Tensor]) -> None:
        for name, rows in weights.items():
            piece = self._engine.pieces[model][name]
            self._from_rows(piece, rows, piece.holder)

    def to_saved(self, model: str, state: LiveState) -> SavedState:
        def describe(value: Any, holder: nn.Parameter) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.dtype if value.shape == holder.shape else value.cpu()

        # A rank that holds none of a parameter has no state for it, and must learn from the others what there is.
        own = {
            name: {entry: describe(value, piece.holder) for entry, value in state[piece.holder].items()}
            for name, piece in self._engine.pieces[model].items()
            if state.get(piece.holder)
        }
        saved: SavedState = {}
        for name, entries in sorted(_merged(self._engine.world.gather(own)).items()):
            piece, saved[name] = self._engine.pieces[model][name], {}
            for entry, value in entries.items():
                held = state.get(piece.holder, {}).get(entry)
                is_sharded = isinstance(value, torch.dtype)
                saved[name][entry] = self._to_rows(model, piece, held, value) if is_sharded else value
        return saved

    def to_live(self, model: str, state: SavedState) -> LiveState:
        live: LiveState = {}
        for name, entries in state.items():
            piece = self._engine.pieces[model][name]
            own = live.setdefault(piece.holder, {})
            for entry, value in entries.items():
                if isinstance(value, DTensor):
                    if entry not in own:
                        own[entry] = torch.zeros_like(piece.holder, dtype=value.dtype)
                    self._from_rows(piece, value, own[entry])
                else:
                    own[entry] = value
        return live


def _guard_group_norms(model: nn.Module) -> None:
    """torch's CPU kernel segfaults if a channels-last input needs no gradient and the weight does.

    In a flat tensor with an adapter, a frozen weight does too.
    """

    def contiguous(norm: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(x if x.requires_grad else x.contiguous() for x in args)

    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(contiguous)


def _merged(parts: list[SavedState]) -> SavedState:
    merged: SavedState = {}
    for name, entries in (item for part in parts for item in part.items()):
        # A rank that was given state on resuming, but holds none of the parameter, never advances its step.
        if name not in merged or entries.get("step", 0) > merged[name].get("step", 0):
            merged[name] = entries
    return merged


def _unit_members(model: nn.Module, plan: ModelPlan) -> dict[str, dict[str, nn.Parameter]]:
    members: dict[str, dict[str, nn.Parameter]] = {unit.path: {} for unit in plan.units}
    for name, parameter in model.named_parameters():
        members[next(path for path in members if not path or name.startswith(f"{path}."))][name] = parameter
    return members
