"""Small training scripts, each written once: `loop` is either plain PyTorch or what `trainer.shard` returns."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import trainer
from tests.support.ranks import run_function

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Plain:
    """The reference: plain PyTorch under the names of `Sharded`."""

    is_main = True

    def __init__(self, models, precision="fp32", **layout):
        self.models, self.scaler = models, torch.amp.GradScaler("cpu", enabled=precision == "fp16")
        for model in models.values() if precision in HALVES else ():
            model.forward = torch.autocast("cpu", HALVES[precision])(model.forward)

    def loader(self, dataloader):
        return dataloader

    def backward(self, loss, count=None, retain_graph=False):
        self.scaler.scale(loss).backward(retain_graph=retain_graph)

    def step(self, optimizer, max_grad_norm=None, keep_other_gradients=False):
        self.scaler.unscale_(optimizer)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = nn.utils.clip_grad_norm_(parameters, max_grad_norm) if max_grad_norm else None
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        return norm

    def mean(self, value, count=None):
        return value.detach()

    def gather(self, rows):
        return rows

    def load(self, folder, **state):
        return False

    def save(self, folder, **state):
        pass

    def state_dict(self, name):
        return self.models[name].state_dict()


def outcome(loop, models, losses):
    weights = {f"{name}.{key}": value for name in models for key, value in loop.state_dict(name).items()}
    return {"losses": torch.tensor([float(loss) for loss in losses]), "weights": weights}


def sharded(script, ranks, *arguments, **options):
    """What the main rank returns. With one rank, it runs as under `python`."""
    return run_function(_run, ranks if ranks > 1 else None, script, arguments, options).results[0]


def _run(script, arguments, options):
    """gloo's own collectives are the nearest to NCCL's."""
    return script(functools.partial(trainer.shard, shared_memory=False), *arguments, **options)


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def joined(first, second):
    return second | {"losses": torch.cat([first["losses"], second["losses"]])}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Tower(nn.Module):
    def __init__(self, inputs, outputs, width=9):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.blocks, self.gain = nn.ModuleList(Block(width) for _ in range(2)), nn.Parameter(torch.tensor(0.9))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x) * self.gain


def rows(count=13, *widths):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(count, width, generator=generator) for width in widths or (4, 2)))


def regression(start, folder=None, steps=8, optimizer=torch.optim.AdamW, **options):
    """Two trained models, a frozen one and a moving average. An epoch has batches of 4, 4, 4 and 1."""
    torch.manual_seed(0)
    models = {"frozen": Tower(4, 5).requires_grad_(False), "encoder": Tower(5, 3), "head": Tower(3, 2)}
    models["ema"] = copy.deepcopy(models["head"]).requires_grad_(False)
    loop = start(models, **options)
    frozen, encoder, head, ema = models.values()
    groups = [{"params": [*encoder.parameters(), *head.blocks.parameters()]}]
    groups.append({"params": [head.gain, *head.first.parameters(), *head.last.parameters()], "lr": 3e-3})
    optimizer = optimizer(groups, lr=1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    loader = loop.loader(DataLoader(rows(), batch_size=4, shuffle=True))
    state, losses = {"optimizer": optimizer, "schedule": schedule, "loader": loader}, []
    if folder:
        loop.load(folder, **state)
    while schedule.last_epoch < steps:
        for x, y in loader:
            loss = functional.mse_loss(head(encoder(frozen(x))).float(), y)
            loop.backward(loss)
            loop.step(optimizer, max_grad_norm=1.0)
            schedule.step()
            with torch.no_grad():
                for average, weight in zip(ema.parameters(), head.parameters(), strict=True):
                    average.lerp_(weight, 0.1)
            losses.append(loop.mean(loss))
            if schedule.last_epoch == steps:
                break
    if folder:
        loop.save(folder, **state)
    return outcome(loop, models, losses)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.tower = nn.BatchNorm1d(6), Tower(6, 4)
        self.first = nn.Linear(3, 6, bias=False)

    def forward(self, z):
        normed = self.norm(self.first(z)[:, :, None].cumsum(1) * z.new_tensor([1.0, -0.5]))
        return self.tower(normed.square().mean(2)) + self.tower.blocks[0].linear.bias[:4]


def gan(start, folder=None, steps=7, clears=True, freezes=False, **options):
    """One pass of the generator serves both losses. The critic has spectral norm and a gradient penalty."""
    torch.manual_seed(0)
    models = {"generator": Generator(), "critic": Tower(4, 1)}
    nn.utils.parametrizations.spectral_norm(models["critic"].first)
    loop = start(models, **options)
    generator, critic = models.values()
    of_generator = torch.optim.Adam(generator.parameters(), 1e-2, betas=(0.5, 0.9), eps=1e-4)
    of_critic = torch.optim.RMSprop(critic.parameters(), 1e-3, momentum=0.5, eps=1e-4)
    loader = loop.loader(DataLoader(rows(13, 4, 3), batch_size=4, shuffle=True))
    progress, losses = {"step": 0}, []
    state = {"of_generator": of_generator, "of_critic": of_critic, "loader": loader, "progress": progress}
    if folder:
        loop.load(folder, **state)
    while progress["step"] < steps:
        for real, z in loader:
            fake = generator(z)
            critic.requires_grad_(True)
            if clears:
                of_critic.zero_grad()
            score = critic(real.requires_grad_())
            [slope] = torch.autograd.grad(score.sum(), real, create_graph=True)
            critic_loss = (functional.softplus(-score) + functional.softplus(critic(fake.detach()))).mean()
            critic_loss = critic_loss + slope.square().sum(1).mean()
            loop.backward(critic_loss)
            loop.step(of_critic)
            critic.requires_grad_(not freezes)
            generator_loss = functional.softplus(-critic(fake)).mean()
            loop.backward(generator_loss)
            loop.step(of_generator, max_grad_norm=0.5)
            losses += [loop.mean(critic_loss), loop.mean(generator_loss)]
            progress["step"] += 1
            if progress["step"] == steps:
                break
    if folder:
        loop.save(folder, **state)
    return outcome(loop, models, losses)


def habits(start, **options):
    """What scripts do with their weights between the calls of a model."""
    torch.manual_seed(0)
    models = {"left": Tower(4, 3), "right": Tower(2, 3), "key": Tower(2, 3).requires_grad_(False)}
    loop = start(models, **options)
    left, right, key = models.values()
    parameters = [*left.parameters(), *right.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, 0.05, momentum=0.9), []
    shadow = [parameter.detach().clone() for parameter in left.parameters()]
    best = None
    with torch.inference_mode():
        losses.append(left(torch.ones(1, 4)).sum())
    for number, (x, y) in enumerate(loop.loader(DataLoader(rows(17), batch_size=4))):
        temperature = left.gain.exp()
        queries = left.forward(x) + right.last(right.blocks[0](right.first(y))) + y @ right.first.weight[:3].T
        with torch.no_grad():
            for slow, fast in zip(key.parameters(), right.parameters(), strict=True):
                slow.data = 0.9 * slow.data + 0.1 * fast.data
            keys = key(y)
        logits = loop.gather(queries) @ loop.gather(right(y) + keys).T * temperature
        contrast = functional.cross_entropy(logits, torch.arange(len(logits)))
        size = queries.square().mean()
        [slope] = torch.autograd.grad(size, left.last.weight, retain_graph=True)
        loss = contrast + size / (1 + slope.norm()) + 1e-2 * sum(parameter.square().sum() for parameter in parameters)
        loop.backward(size, retain_graph=True)
        loop.backward(loss / 2)
        losses.append(loop.mean(loss))
        if number % 2:
            losses.append(nn.utils.clip_grad_norm_(parameters, 0.5))
            left.first.weight.grad[:5].zero_()
            right.first.bias.grad = right.first.bias.grad * (torch.arange(9) > 3)
            left.last.weight.grad[1] = 0
            loop.step(optimizer)
            best = copy.deepcopy(loop.state_dict("right")) if number == 1 else best
            optimizer.state.clear()
            left.first.weight.data[8] = y.new_ones(4)
            right.first.bias.data[2:7].mul_(0.5)
            with torch.no_grad():
                left.last.weight.clamp_(-0.3, 0.3)
                for average, weight in zip(shadow, left.parameters(), strict=True):
                    average.mul_(0.5).add_(weight, alpha=0.5)
                losses.append(loop.mean(left(x).mean()))
    for average, weight in zip(shadow, left.parameters(), strict=True):
        weight.data.copy_(average)
    right.load_state_dict(best)
    torch.manual_seed(1)
    nn.init.normal_(right.first.weight)
    return outcome(loop, models, losses)
