"""Each preset against the implementation of its authors, of torch or of transformers, on whole tensors."""

import copy
import functools
import json
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import trainer.training.run
from tests.optim import jobs
from tests.optim.jobs import PRESETS, assert_follows, assert_weights, exported
from tests.optim.replay import RecordGradients
from tests.support import reference
from tests.support.compare import assert_identical, assert_same_updates, weights_of
from tests.support.faults import BeforeStep
from tests.support.operators import WatchSteps
from tests.support.ranks import command, config_of, train
from trainer.checkpoint.tensors import stored_tensors
from trainer.errors import InputError
from trainer.optim.adafactor import Adafactor
from trainer.optim.muon import Muon
from trainer.optim.prodigy import Prodigy
from trainer.runs.state import read_state
from trainer.sharding.modules import paths_by_parameter
from trainer.sharding.shards import local
from trainer.training.optimizers import HIDDEN, is_hidden_matrix

EVERY_CHECKPOINT = "checkpoint.every=1", "checkpoint.keep=null"


@pytest.fixture
def five(tmp_path):
    return ["+experiment=optimizers", f"output_dir={tmp_path / 'run'}"]


def recorded(*settings, prepare=None, **options):
    return train(*settings, prepare=RecordGradients(prepare), **options)


def assert_all_follow(run):
    for name in PRESETS:
        assert_follows(run, name, jobs.replayed(run, name), 3e-4)


def test_on_one_device(five):
    run = recorded(*five, ranks=1)
    assert_all_follow(run)
    assert max(row["lr/prodigy"] for row in run.metrics) == 1


def test_on_uneven_shards_with_an_exact_resume_and_no_reads(five, tmp_path):
    watch = WatchSteps(tmp_path / "seen.json", range(2, 4))
    unbroken = recorded(*five, "data.workers=1", f"output_dir={tmp_path / 'once'}", ranks=3, prepare=watch)
    assert_all_follow(unbroken)
    assert {read for step in watch.read() for read in step["reads"]} <= {"tolist in conclude"}
    train(*five, "train.stop_at=4", "checkpoint.every=1", ranks=3)
    resumed = train(*five, ranks=3)
    assert resumed.losses == unbroken.losses
    assert_identical(resumed.weights, unbroken.weights)


def test_across_resumes_on_other_layouts(five):
    recorded(*five, "train.stop_at=2", "fsdp.strategy=grad_op", ranks=2)
    recorded(*five, "train.stop_at=4", "fsdp.offload=true", ranks=3)
    recorded(*five, "train.stop_at=5", ranks=1)
    recorded(*five, "train.stop_at=7", "fsdp.strategy=hybrid", "fsdp.group_size=2", ranks=4)
    assert_all_follow(recorded(*five, "fsdp.strategy=replicate", ranks=2))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, []),
        (2, ["backend.shared_memory=true", "train.micro_batch_size=1", "fsdp.wrap_policy=size", "fsdp.min_params=1"]),
        (2, ["fsdp.strategy=replicate", "fsdp.offload=true"]),
        (4, ["fsdp.strategy=hybrid", "fsdp.group_size=2"]),
    ],
)
def test_on_more_layouts(ranks, layout, five):
    assert_all_follow(recorded(*five, *layout, ranks=ranks))


def stored(checkpoint):
    entries = stored_tensors(checkpoint).items()
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries}
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors


def test_a_step_that_overflows_fp16_changes_no_state(five):
    run = recorded(*five, "precision=fp16", "precision.initial_scale=64", "+task.overflows_at=3", *EVERY_CHECKPOINT)
    assert [row["step"] for row in run.metrics if row["skipped"]] == [3]
    before, after = (run.folder / "checkpoints" / f"step-{step:08d}" for step in (2, 3))
    assert_identical(stored(after), stored(before))
    assert read_state(after).optimizer_values == read_state(before).optimizer_values
    for name in PRESETS:
        wanted = jobs.replayed(run, name, skip=3, tolerance=0.05)
        assert_weights(exported(run.folder / "export", name), wanted, 3e-4)


def test_master_weights_may_become_bf16_and_back(five):
    recorded(*five, "train.stop_at=2", ranks=1)
    recorded(*five, "train.stop_at=4", "precision=bf16", "precision.master=bf16")
    run = recorded(*five, ranks=1)
    for name in PRESETS:
        wanted = jobs.replayed(run, name, tolerance=0.3)  # a bias's gradient is what is left when its terms cancel
        assert jobs.losses_of(run, name) == pytest.approx(wanted.losses, rel=0.02), name
        if name != "muon":  # which magnifies the rounding of its momentum to bf16
            found = {key: value for key, value in run.weights.items() if key.startswith(f"{name}.")}
            assert_same_updates(found, weights_of({name: wanted.model}), weights_of({name: wanted.start}), 0.08)


def compare_muons(stepper):
    """With the very same gradients, which training on other ranks does not give, no rounding is there to magnify."""
    mesh, generator = stepper._engine.trained_parameters("first")[0].device_mesh, torch.Generator().manual_seed(0)
    shapes = [(7, 5), (2, 9), (5, 2, 3, 3), (40, 4), (2, 3, 40)]
    whole = [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]

    def shard(tensor):
        return distribute_tensor(tensor.detach().clone(), mesh, [Shard(0)], src_data_rank=None)

    sharded = [nn.Parameter(shard(parameter)) for parameter in whole]
    ours, theirs = Muon([{"params": sharded, HIDDEN: True}], 0.01), jobs.muon_on(whole)
    for _ in range(3):
        for plain, split in zip(whole, sharded, strict=True):
            plain.grad = torch.randn(plain.shape, generator=generator)
            split.grad = shard(plain.grad)
        ours.step()
        theirs.step()
    torch.testing.assert_close([split.full_tensor() for split in sharded], whole, atol=1e-6, rtol=0)
    print("the two agree", flush=True)


def test_muon_on_shards_is_torchs_on_whole_matrices(toy):
    assert "the two agree" in train(*toy, "train.steps=1", ranks=3, prepare=BeforeStep(1, None, compare_muons)).output


def step_both(ours, theirs, gradient_sizes):
    """Each is a function of the parameters. The gradients are those of a quadratic bowl."""
    generator = torch.Generator().manual_seed(0)
    start = [nn.Parameter(torch.randn(shape, generator=generator)) for shape in [(5, 7), (4,), (3, 2, 3, 3)]]
    results = []
    for make in (ours, theirs):
        optimizer = make(parameters := copy.deepcopy(start))
        for size in gradient_sizes:
            for parameter in parameters:
                parameter.grad = parameter.detach() * size
            optimizer.step()
        results.append([(after - before).detach() for after, before in zip(parameters, start, strict=True)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"use_bias_correction": True, "safeguard_warmup": True, "weight_decay": 0.1},
        {"decouple": False, "weight_decay": 0.1, "d_coef": 2.0, "growth_rate": 1.2},
        {"betas": (0.0, 0.99), "beta3": 0.9},
    ],
)
def test_prodigys_options_are_its_authors(options):
    import prodigyopt

    options |= {"lr": 0.8, "d0": 1e-3}
    ours, theirs = (functools.partial(kind, **options) for kind in (Prodigy, prodigyopt.Prodigy))
    step_both(ours, theirs, [0] * options.get("decouple", True) + [1] * 12)


def test_adafactors_options_are_those_of_transformers():
    options = {"lr": 0.1, "scale_parameter": True, "clip_threshold": 0.5, "decay_rate": -0.5, "weight_decay": 0.1}
    step_both(functools.partial(Adafactor, **options), functools.partial(jobs.adafactor, **options), [0, 1, 0.1, 9, 1])


@pytest.mark.wide
def test_the_compiled_8_bit_step_that_gpus_take_agrees():
    from trainer.optim import adamw8bit

    start, results = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), []
    for step_blocks in (adamw8bit._step_blocks, adamw8bit._compiled_step):
        optimizer = adamw8bit.AdamW8bit([weight := nn.Parameter(start.clone())], 0.01)
        optimizer._step_blocks = step_blocks
        for step in range(4):
            weight.grad, optimizer.param_groups[0]["lr"] = start.roll(step), 0.01 / (step + 1)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                optimizer.step()
        results.append(weight.detach() - start)
    assert (results[0] - results[1]).norm() < 1e-3 * results[0].norm()


def test_muon_takes_the_hidden_matrices_of_stock_models(base):
    from transformers import LlamaConfig, LlamaForCausalLM

    def hidden(model):
        return {paths[0] for p, paths in paths_by_parameter(model).items() if is_hidden_matrix(model, p, paths)}

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes))
    assert hidden(llama) == {name for name, _ in llama.named_parameters() if "_proj" in name}
    unet = reference.load(base).unet
    inner = {name for name, p in unet.named_parameters() if p.ndim > 1 and "block" in name}
    assert hidden(unet) == inner
    norms = torch.nn.utils.parametrizations.spectral_norm, torch.nn.utils.parametrizations.weight_norm
    normed = torch.nn.Sequential(*(norm(torch.nn.Conv2d(2, 2, 1)) for norm in norms))
    assert hidden(normed) == {"0.parametrizations.weight.original", "1.parametrizations.weight.original1"}


def test_prodigy_has_its_own_default_rate():
    demo = "+experiment=vae_gan", "optimizer=prodigy", "models.vae.lr=0.5"
    models = config_of(*demo).models
    assert (models["vae"].lr, models["discriminator"].lr) == (0.5, 1)


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("models.last.lr", ["models.last.lr=1e-4"]),
        (
            "models.last.parts.bias.lr",
            ["models.last.lr=${default_lr:1e-4}", "models.last.parts={bias: {match: [bias], lr: 1e-5}}"],
        ),
    ],
)
def test_prodigy_refuses_a_rate_that_was_meant_for_adamw(key, settings, toy, tmp_path):
    output = train(*toy, "optimizer=prodigy", *settings, ranks=1, status=2).output
    assert f"{key} is below 0.01" in output
    assert not (tmp_path / "run").exists()


def allow_small_rates(rank):
    trainer.training.run.refuse_replaced_rates = lambda *arguments: None


def test_a_run_that_an_earlier_release_began_at_such_a_rate_goes_on_at_1(toy, tmp_path):
    prodigy = *toy, "optimizer=prodigy", "optimizer.args.d0=1e-3"
    unbroken = train(*prodigy, "models.last.lr=1", f"output_dir={tmp_path / 'unbroken'}", ranks=1)
    train(*prodigy, "models.last.lr=1e-4", "train.stop_at=2", ranks=1, prepare=allow_small_rates)
    train(*prodigy, "models.last.lr=1e-4", "train.stop_at=4", ranks=1)
    assert train(*prodigy, "models.last.lr=1", ranks=1).losses == unbroken.losses


def record_state_bytes(file, stepper):
    def local_bytes(value):
        if isinstance(value, dict):
            return sum(map(local_bytes, value.values()))
        return local(value).untyped_storage().nbytes() if torch.is_tensor(value) else 0

    file.write_text(json.dumps(sum(local_bytes(optimizer.state) for optimizer in stepper._optimizers.values())))


def planned(capsys, *settings):
    capsys.readouterr()
    command("plan", *settings, "--json")
    return json.loads(capsys.readouterr().out)


def test_plan_knows_the_state_and_the_checkpoint(five, tmp_path, capsys):
    record = functools.partial(record_state_bytes, tmp_path / "bytes")
    train(*five, "train.steps=2", ranks=3, prepare=BeforeStep(2, 0, record))
    plan = planned(capsys, *five, "devices=3", "--config-dir", "tests/conf")
    assert plan["device"]["optimizer"] == json.loads((tmp_path / "bytes").read_text())
    saved = stored(tmp_path / "run" / "checkpoints" / "step-00000002")
    assert plan["checkpoint"] == sum(tensor.nbytes for tensor in saved.values())


@pytest.mark.wide
@pytest.mark.parametrize(("name", "share"), [("adafactor", 0.05), ("adamw8bit", 0.3)])
def test_the_state_of_sd15_is_a_small_share_of_adamws(name, share, capsys):
    plan = planned(capsys, "+experiment=sd_unet_te", "pipeline=sd15", "devices=3", f"optimizer={name}")
    assert 0 < plan["device"]["optimizer"] < share * 8 * (859_520_964 + 123_060_480) / 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *((["fsdp.engine=fsdp1", f"optimizer={name}"], "fsdp.engine=fsdp2") for name in PRESETS if "free" not in name),
        *((["backend=xla", f"optimizer={name}"], "backend=xla") for name in PRESETS),
        (["optimizer=adafactor", "optimizer.betas=[0.9,0.99]"], "does not apply to adafactor"),
    ],
)
def test_what_cannot_work_is_refused_by_the_config(settings, words, toy):
    with pytest.raises(InputError, match=f"first.*{words}|{words}.*first"):
        config_of(*toy, *settings)


def hide_torchao(rank):
    for name in ("torchao.optim.adam", "torchao.optim.quant_utils"):
        sys.modules[name] = None


def test_a_missing_package_is_named(toy):
    assert "pip install torchao" in train(*toy, "optimizer=adamw8bit", ranks=1, prepare=hide_torchao, status=2).output


def test_an_option_that_a_preset_lacks_is_named(toy):
    with pytest.raises(InputError, match=r"optimizer\.args\.slice_p does not apply to prodigy"):
        config_of(*toy, "optimizer=prodigy", "optimizer.args.slice_p=11")
