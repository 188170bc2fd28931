"""What the package uses of torch beyond its public interface. A name that has gone fails by itself."""

import ast
import functools
import pkgutil
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[1] / "trainer"
SOURCES = {str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in sorted(PACKAGE.rglob("*.py"))}
HOMES = {
    "torch_internals.py",
    *(f"sharding/{name}.py" for name in ("fsdp2_internals", "fsdp1", "autograd_graph", "precision", "transforms")),
    *("distributed/cuda.py", "distributed/torchrun.py", "planning/stand_ins.py"),
    *("optim/muon.py", "optim/rounding.py", "optim/adamw8bit.py", "optim/shards.py"),
}
"""The modules that may name a private module or function of torch."""
ON_OBJECTS = {
    "nn/modules/module.py": "_parameters _buffers _non_persistent_buffers_set _forward_pre_hooks _apply _call_impl",
    "nn/modules/rnn.py": "_flat_weights",
    "_C/__init__.pyi": "_version _base _backward_hooks _make_subclass _sequence_nr _make_wrapper_subclass",
    "_tensor.py": "_post_accumulate_grad_hooks",
    "_ops.py": "_schema",
    "library.py": "_destroy",
    "distributions/distribution.py": "_batch_shape",
    "optim/optimizer.py": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
    "optim/lr_scheduler.py": "_wrapped_by_lr_sched _opt_called",
    "distributed/tensor/_api.py": "_local_tensor _spec",
    "distributed/fsdp/_fully_shard/_fsdp_state.py": "_state_ctx _fsdp_param_group _training_state all_states "
    "post_backward_final_callback_queued",
    "distributed/fsdp/_fully_shard/_fsdp_param_group.py": "_to_sharded _record_post_forward post_backward pre_backward "
    "pre_forward post_forward wait_for_unshard fsdp_params reduce_grads",
    "distributed/fsdp/_fully_shard/_fsdp_param.py": "_module_info _sharded_param_data _unsharded_param "
    "unsharded_accumulated_grad init_dtype_attrs",
    "distributed/fsdp/_flat_param.py": "_fqns _shard_param_infos _params needs_unshard uses_sharded_strategy",
    "distributed/fsdp/fully_sharded_data_parallel.py": "_flat_param _handle _is_root",
}
"""Those that are used on an object, by the file of torch that has them."""


def private_names(tree):
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    names = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
    names += [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    names = [re.sub(r"^dist\.", "torch.distributed.", name) for name in names]
    return {name for name in names if re.fullmatch(r"torch(\.\w+)*\._[A-Za-z][\w.]*", name)}


NAMES = {file: private_names(tree) for file, tree in SOURCES.items()}


@pytest.mark.parametrize("name", sorted(set().union(*NAMES.values())))
def test_it_is_still_there(name):
    if name.startswith("torch._C._cuda"):  # a CPU build has only their signatures
        assert name.rpartition(".")[2] in words_of("_C/__init__.pyi")
    else:
        pkgutil.resolve_name(name)


@functools.cache
def words_of(file):
    return set(re.findall(r"\w+", (Path(torch.__file__).parent / file).read_text()))


@pytest.mark.parametrize(("file", "name"), [(file, name) for file, own in ON_OBJECTS.items() for name in own.split()])
def test_an_object_still_has_it(file, name):
    assert name in words_of(file)


def test_they_stay_in_few_modules():
    """The `_foreach` operators are in torch's manual."""
    users = {file for file, names in NAMES.items() if any("._foreach_" not in name for name in names)}
    assert users == HOMES


def test_a_process_group_counts_its_collectives_and_a_node_takes_a_number():
    assert hasattr(torch.distributed.ProcessGroup, "_get_sequence_number_for_group")
    assert hasattr(torch._C._FunctionBase, "_set_sequence_nr")
