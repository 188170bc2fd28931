"""What a script gets wrong, or what cannot be computed, stops with a message that says what to do."""

import copy
import io
import itertools
import time

import pytest
import torch
from diffusers import AutoencoderKL
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

import trainer
from tests.own_loop.scripts import Tower, rows
from tests.support.ranks import run_function

X = torch.ones(2, 4)


def two(**options):
    first, second = Tower(4, 4), Tower(4, 4)
    return trainer.shard({"first": first, "second": second}, **options), first, second


def refused(text):
    return pytest.raises(trainer.RunError, match=text)


def wrong_arguments():
    model = Tower(4, 4)
    for options, text in [
        ({"precision": "bfloat16"}, "Did you mean 'bf16'"),
        ({"strategy": {"modle": "full"}}, "strategy names 'modle', which is no model. Did you mean 'model'"),
        ({"strategy": "ful"}, r'strategy=\{"model": "ful"\} is not valid. Did you mean .full.'),
        ({"wrap_classes": ["Blok"]}, r"wrap_classes=.* has no block of class 'Blok'"),
        ({"state": {"model": {"total": "gain"}}}, "state has the rule 'total'"),
        ({"written": {"model": "gian"}}, "Did you mean 'gain'"),
        ({"group_size": 1}, "group_size has no effect"),
        ({"min_params": 10}, "min_params has no effect"),
        ({"device": "xla"}, "does not run on XLA"),
        ({"strategy": "hybrid", "group_size": 2}, "group_size=2 must divide"),
    ]:
        with refused(text):
            trainer.shard({"model": model}, **options)
    for models, text in [
        (model, "takes modules by name"),
        ({"whole": model, "part": model.first}, "part.weight is also in whole"),
        ({"list": model.blocks}, "Give each of its modules a name"),
        ({"model": Tower(4, 4).double()}, "torch.float64"),
        ({"model": Tower(4, 4).requires_grad_(False)}, "No parameter requires a gradient"),
    ]:
        with refused(text):
            trainer.shard(models)
    with refused("line has no repeated blocks"):
        trainer.shard({"model": model, "line": nn.Linear(1, 1)}, activation_checkpointing={"line": True})
    trainer.shard({"model": model})  # none of those has changed it
    with refused("sharded already"):
        trainer.shard({"model": model})


def test_wrong_arguments_leave_the_models_as_they_were():
    run_function(wrong_arguments, None)


def wrong_steps():
    model, late = Tower(4, 4), Tower(4, 4).requires_grad_(False)
    early = torch.optim.SGD(model.parameters(), 0.1)
    sharded = trainer.shard({"model": model, "late": late})
    with refused(r"Call sharded.backward\(loss\)"):
        model(X).mean().backward()
    with refused("takes the mean loss"):
        sharded.backward(model(X))
    sharded.backward(model(X).mean())
    with refused("Make the optimizer after trainer.shard"):
        sharded.step(early)
    with refused("late.gain was frozen when it was sharded"):
        sharded.step(torch.optim.SGD(late.requires_grad_().parameters(), 0.1))
    with refused("would never be called"):
        model.gain.register_hook(print)
    with refused("Copy it first"):
        copy.deepcopy(model)
    with refused("one rank's shard"):
        torch.save(model.state_dict(), io.BytesIO())

    sharded, first, second = two()
    often, seldom = (torch.optim.SGD(each.parameters(), 0.1) for each in (first, second))
    for _ in range(2):
        sharded.backward(second(first(X)).mean())
        sharded.step(often)
    with refused("gradients in second, and it is not clear whether they count"):
        sharded.step(seldom)

    vae = AutoencoderKL(block_out_channels=[4], norm_num_groups=2)
    trainer.shard({"vae": vae})
    with refused(r'sharded.state_dict\("vae"\)'):
        vae.save_pretrained("nowhere")


def wrong_loaders():
    sharded, model, _ = two()
    with refused("in place of the DistributedSampler"):
        sharded.loader(DataLoader(rows(), sampler=DistributedSampler(rows())))
    with refused("split the data set differently"):
        iter(sharded.loader(DataLoader(Subset(rows(), [torch.distributed.get_rank()]))))
    own = torch.ones(1 + torch.distributed.get_rank(), 2)
    assert sharded.gather(own).shape == (3, 2)
    with refused("Pad the rows to one shape"):
        sharded.gather(own.T)
    for x, _ in sharded.loader(DataLoader(rows(), batch_size=4)):
        with torch.no_grad():
            seen = [sharded.mean(model(held).mean()) for held, _ in sharded.loader(DataLoader(rows(3), batch_size=3))]
        sharded.backward(model(x).mean())
    with refused("some have repeated a row"):
        sharded.mean(seen[0], count=3)
    with refused("some have repeated a row"):
        sharded.gather(torch.ones(7))
    for ahead in (list, lambda loader: itertools.islice(itertools.cycle(loader), 8)):
        with refused("a batch of 1 or 4 samples"):
            for x, _ in ahead(sharded.loader(DataLoader(rows(), batch_size=4))):
                sharded.backward(model(x).mean())
    for x, _ in list(sharded.loader(DataLoader(rows(), batch_size=4, drop_last=True))):
        sharded.backward(model(x).mean())


def ranks_apart(strategy):
    sharded, first, second = two(strategy=strategy)
    with refused("Rank 0 calls .*first.*, while rank 1 calls .*second"):
        sharded.backward((first if sharded.is_main else second)(X).mean())


def on_two_ranks():
    wrong_steps()
    wrong_loaders()
    ranks_apart("full")
    ranks_apart("replicate")
    with refused("built different models: they differ in model.bias, model.weight"):
        trainer.shard({"model": nn.Linear(1, 1 + torch.distributed.get_rank())})


def test_misuse_on_two_ranks():
    run_function(on_two_ranks, 2)


def only_the_main_rank_saves(folder):
    sharded, *_ = two()
    if sharded.is_main:
        sharded.save(folder)


def test_a_call_on_one_rank_ends_the_job(tmp_path):
    output = run_function(only_the_main_rank_saves, 2, tmp_path, status=1).output
    assert f"Rank 0 saves to {tmp_path}, while rank 1 has reached the end of the script" in output


def one_rank_hangs():
    sharded, model, _ = two(stall_seconds=1)
    time.sleep(2)  # no rank waits for another
    sharded.print("idled", flush=True)
    time.sleep(0 if sharded.is_main else 100)
    model(X)


def test_a_rank_that_keeps_the_others_waiting_is_named():
    output = run_function(one_rank_hangs, 2, status=1).output
    assert "idled" in output
    assert "Rank 1 has stalled for 1 s" in output
    assert "raise stall_seconds" in output


def one_rank_reads_a_weight():
    sharded, model, _ = two(stall_seconds=1, shared_memory=False)
    if sharded.is_main:
        model.first.weight.std()
    model(X)


def test_ranks_in_different_collectives_do_not_wait_for_ever():
    assert "in different collectives" in run_function(one_rank_reads_a_weight, 2, status=1).output


def wrong_checkpoints(folder):
    sharded, first, _ = two(keep_checkpoints=2)
    optimizer = torch.optim.AdamW(first.parameters())
    assert not sharded.load(folder, optimizer=optimizer)
    with refused("step= must be a dict"):
        sharded.save(folder, step=3)
    for number in range(3):
        sharded.save(folder, optimizer=optimizer, progress={"number": number})
    assert sorted(path.name for path in folder.iterdir()) == ["step-00000001", "step-00000002"]
    sharded.save(folder / "best")

    sharded, first, _ = two()
    with refused("is not from this run"):
        sharded.save(folder)
    with refused("saved without optimiser=. Did you mean 'optimizer'"):
        sharded.load(folder, optimiser=torch.optim.AdamW(first.parameters()))
    with refused("holds a AdamW"):
        sharded.load(folder, optimizer=torch.optim.SGD(first.parameters()))
    (folder / "step-00000002" / "state.json").write_text("{}")
    with pytest.warns(match="step-00000002 is damaged"):
        assert sharded.load(folder, progress=(progress := {}))
    assert progress == {"number": 1}
    sharded.save(folder / "best")
    with torch.no_grad():
        first.gain.fill_(torch.inf)
    with refused("weights of first are not finite"):
        sharded.save(folder)


def test_checkpoints_of_another_run_or_of_other_state_are_refused(tmp_path):
    run_function(wrong_checkpoints, None, tmp_path)
