"""Small research jobs that train in plain PyTorch and trip FSDP up. One run trains any number of them side by side."""

import copy
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call
from torch.nn.functional import conv2d, linear, softplus

import trainer
from tests.support import reference
from tests.support.ranks import train

IMAGES = torch.randn(11, 3, 4, 4, generator=torch.Generator().manual_seed(0)) + torch.arange(11.0).view(-1, 1, 1, 1) / 5
RATE, STEPS, BATCH = 0.02, 4, 5
"""Steps of 5, 5, 1 and 5 rows: on two ranks, each has padding, and in one a rank has nothing else."""


def error(output):
    return (output.float().flatten(1) - 0.5).square().mean(1)


def plain(net, images):
    return error(net(images))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 5), nn.Linear(5, 4)

    def forward(self, hidden):
        return hidden + self.second(self.first(hidden).tanh())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block(), Block()]), nn.Linear(4, 4)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)

    def embed(self, hidden):
        return self.head(self.blocks[0](hidden))


def inner_feature(net, images):
    features = []
    with net.blocks[1].first.register_forward_hook(lambda module, inputs, output: features.append(output)):
        net(images)
    return error(features[0].sin())


def gradient_penalty(net, images):
    images = images.detach().requires_grad_()
    score = net(images).float().flatten(1).mean(1)
    (slope,) = torch.autograd.grad(score.sum(), images, create_graph=True)
    return softplus(-score) + 5 * slope.square().flatten(1).sum(1)


def gradient_of_one_weight(net, images):
    """The gradient is that of the output's sum with respect to a bias, which is known, and is checked."""
    output = net(images)
    (gradient,) = torch.autograd.grad(output.sum(), net.head.bias, retain_graph=True)
    return error(output) * gradient.float().mean() / output[..., 0].numel()


def children(net, images):
    return error(net.head(net.blocks[2].second(net.blocks[0].first(images))) + net.embed(images))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return 2 * weight

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def parameters(net, images):
    early = net.blocks[1].first.weight
    penalty = sum(parameter.float().square().sum() for parameter in net.parameters())
    custom = Double.apply(net.blocks[2].second.weight).float().sin().sum()
    return error(linear(net(images), early)) + 0.01 * (penalty + custom)


def clipped(net, images):
    for parameter in net.blocks[0].parameters():
        parameter.data.clamp_(-0.2, 0.2)
    return error(net(images))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(9, 4))

    def forward(self, rows):
        return self.weight[:rows]


class OddOutputs(nn.Module):
    """A unit that returns a view of its weight, one whose output is changed in place, and one that hides it."""

    class Hiding(Block):
        def forward(self, hidden):
            return type("Box", (), {"value": super().forward(hidden)})

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Table(), nn.Linear(4, 4), self.Hiding()])

    def forward(self, hidden):
        hidden = self.parts[1](hidden + self.parts[0](4))
        hidden += 1
        return self.parts[2](hidden).value


class Forces(Stack):
    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        energy = super().forward(positions).square().sum()
        return self.head(torch.autograd.grad(energy, positions, create_graph=True)[0]) / 4


class Experts(nn.Module):
    """Each image goes to one expert, and none ever goes to the last."""

    def __init__(self):
        super().__init__()
        self.experts, self.head = nn.ModuleList([nn.Linear(4, 4) for _ in range(4)]), nn.Linear(4, 4)

    def forward(self, hidden):
        routes = hidden.flatten(1).mean(1).clamp(0, 2).round().long().tolist()
        return self.head(torch.stack([self.experts[route](row) for route, row in zip(routes, hidden, strict=True)]))


class Branching(Stack):
    def forward(self, hidden):
        routes = hidden.flatten(1).mean(1).clamp(0, 2).round().long().tolist()
        return self.head(torch.stack([self.blocks[route](row) for route, row in zip(routes, hidden, strict=True)]))


class NormAndActivation(nn.BatchNorm2d):
    def forward(self, hidden):
        return super().forward(hidden).tanh()


def batch_norm():
    def block(norm):
        return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), norm, nn.Tanh())

    return nn.Sequential(block(nn.BatchNorm2d(3)), block(NormAndActivation(3, momentum=None)))


def twice_the_rows(net, images):
    return error(torch.cat(net(torch.cat([images, images.flip(2)])).chunk(2), 1))


def spectral_norm():
    older, newer = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    return nn.Sequential(nn.Sequential(older(nn.Conv2d(3, 5, 1)), nn.Tanh()), nn.Sequential(newer(nn.Conv2d(5, 3, 1))))


class Buffered(nn.Module):
    """An fp32 table that promotes the activations, a fixed kernel, a mask of infinities and two-dimensional times."""

    _keep_in_fp32_modules = ("exact",)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(1, 3), nn.Linear(4, 4))])
        self.exact, self.temperature = nn.Linear(4, 4), nn.Parameter(torch.tensor(0.997))
        self.register_buffer("table", torch.randn(4))
        self.register_buffer("kernel", torch.randn(3, 3, 1, 1) / 3)
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, hidden, times):
        assert times.dtype == self.table.dtype == self.exact.weight.dtype == self.temperature.dtype == torch.float32
        hidden = self.exact(conv2d(self.blocks[0](hidden + self.table), self.kernel))
        assert hidden.dtype == torch.float32
        return (hidden * self.temperature + self.mask).softmax(-1) + (times[..., None, None] - 997)


def with_times(net, images):
    return error(net(images, torch.full((len(images), 1), 997.0)))


class RunningMean(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, hidden):
        output = super().forward(hidden - self.mean)
        self.mean.data.lerp_(hidden.mean((0, 1, 2)), 0.5)
        return output


def first_block_only(net, images):
    return error(net.embed(images))


class FlattenedGru(nn.GRU):
    """Moves its weights to new memory, in place, as cuDNN does on a GPU."""

    def flatten_parameters(self):
        with torch.no_grad():
            for weight in self._flat_weights:
                if type(weight) in (torch.Tensor, nn.Parameter) and not weight.is_meta:
                    weight.set_(weight.clone())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([FlattenedGru(4, 4, batch_first=True)])

    def forward(self, hidden):
        return self.layers[0](hidden.flatten(1, 2))[0]


class MaskedConvolution(nn.Conv2d):
    """As in PixelCNN."""

    def forward(self, hidden):
        self.weight.data *= torch.ones(3, 3).tril()
        return super().forward(hidden)


class MaxNormLinear(nn.Linear):
    """As in EEGNet."""

    def forward(self, hidden):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(hidden)


class ClampedLinear(nn.Linear):
    def forward(self, hidden):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().forward(hidden)


def self_writing():
    return nn.Sequential(MaskedConvolution(3, 3, 3, padding=1), MaxNormLinear(4, 4), ClampedLinear(4, 4))


def assigned(net, images):
    for parameter in net.parameters():
        parameter.data = parameter.data.clamp(-0.2, 0.2)
    return error(net(images))


def meta_learning(net, images):
    """One inner step of MAML, and then a call with a single substitute."""
    weights = dict(net.named_parameters())
    slopes = torch.autograd.grad(error(net(torch.ones(2, 4))).sum(), list(weights.values()), create_graph=True)
    adapted = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
    return error(functional_call(net, adapted, images)) + substituted(net, images)


def substituted(net, images):
    return error(functional_call(net, {"blocks.1.second.bias": torch.ones(4)}, images) + net(images))


def jacobian(net, images):
    return error(torch.func.vmap(torch.func.jacrev(net))(images[:, 0, 0]))


def sparse_table():
    return nn.Sequential(nn.Embedding(9, 4, sparse=True), Block())


def looked_up(net, images):
    return error(net(images.abs().mul(4).long().clamp(max=8)))


JOBS = {
    "inner_feature": (Stack, inner_feature),
    "gradient_penalty": (Stack, gradient_penalty),
    "one_weight": (Stack, gradient_of_one_weight),
    "called_children": (Stack, children),
    "read_parameters": (Stack, parameters),
    "clipped": (Stack, clipped),
    "odd_outputs": (OddOutputs, plain),
    "forces": (Forces, plain),
    "experts": (Experts, plain),
    "branching": (Branching, plain),
    "batch_norm": (batch_norm, twice_the_rows),
    "penalised_batch_norm": (batch_norm, gradient_penalty),
    "spectral_norm": (spectral_norm, gradient_penalty),
    "buffered": (Buffered, with_times),
    "running_mean": (RunningMean, plain),
    "uncalled_blocks": (Stack, first_block_only),
    "recurrent": (Recurrent, plain),
}
RARER_JOBS = {
    "self_writing": (self_writing, plain),
    "assigned": (Stack, assigned),
    "meta_learning": (Stack, meta_learning),
    "substituted": (Stack, substituted),
    "jacobian": (Stack, jacobian),
    "sparse": (sparse_table, looked_up),
}
"""Not run on every layout."""
_ALL_JOBS = JOBS | RARER_JOBS


def build(job):
    return _ALL_JOBS[job][0]()


@dataclass
class Research(trainer.Task):
    def dataset(self):
        return IMAGES

    def prepare(self, example, draws):
        return {"images": example}

    def loss(self, models, batch, phase):
        return {job: _ALL_JOBS[job][1](models[job], batch["images"]) for job in self.config.models}


def settings_of(jobs, folder):
    settings = ["+experiment=custom", f"task._target_={__name__}.Research", f"output_dir={folder / 'run'}"]
    settings += ["backend=cpu", "backend.shared_memory=false", "data.workers=0", "train.max_grad_norm=null"]
    settings += ["optimizer=sgd", "optimizer.momentum=0.5", "optimizer.weight_decay=0.1"]
    for job in jobs:
        (folder / job).mkdir(exist_ok=True)
        save_file(reference.seeded(job, _ALL_JOBS[job][0]).state_dict(), folder / job / "model.safetensors")
        model = f"_target_: {__name__}.build, args: {{job: {job}}}, path: {folder / job}, mode: train, lr: {RATE}"
        settings.append(f"+models.{job}={{{model}}}")
    settings += ["models.branching.find_unused_parameters=true"] * ("branching" in jobs)
    settings += ["models.running_mean.state.mean=[mean]"] * ("running_mean" in jobs)
    return [*settings, f"train.steps={STEPS}", f"train.batch_size={BATCH}"]


def in_plain_pytorch(job):
    net, losses = reference.seeded(job, _ALL_JOBS[job][0]), []
    optimizer = torch.optim.SGD(net.parameters(), RATE, momentum=0.5, weight_decay=0.1)
    for _, indices in reference.batches(len(IMAGES), BATCH, STEPS):
        optimizer.zero_grad()
        (loss := _ALL_JOBS[job][1](net, IMAGES[indices]).mean()).backward()
        for parameter in (p for p in net.parameters() if p.grad is not None):
            parameter.grad = parameter.grad.to_dense()  # weight decay needs it
        optimizer.step()
        losses.append(loss.item())
    return losses, copy.deepcopy(net.state_dict())


def assert_match_plain_pytorch(jobs, folder, *settings, ranks=2, tolerance=1e-5, **options):
    run = train(*settings_of(jobs, folder), *settings, ranks=ranks, **options)
    for job in jobs:
        losses, state = in_plain_pytorch(job)
        found = (
            [row.get(f"loss/{job}", row["loss"]) for row in run.metrics],
            load_file(run.folder / "export" / job / "model.safetensors"),
        )
        torch.testing.assert_close(found, (losses, state), atol=tolerance, rtol=tolerance, msg=f"{job}: {{}}".format)
    return run
