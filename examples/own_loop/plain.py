"""Fine-tunes a Stable Diffusion's UNet and text encoder. Its arguments: MODEL OUTPUT STEPS."""

import itertools
import sys

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader
from transformers import CLIPTextModel, CLIPTokenizer

base, output, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

tokenizer = CLIPTokenizer.from_pretrained(base, subfolder="tokenizer")
noise_schedule = DDPMScheduler.from_pretrained(base, subfolder="scheduler")
unet = UNet2DConditionModel.from_pretrained(base, subfolder="unet").train()
text_encoder = CLIPTextModel.from_pretrained(base, subfolder="text_encoder").train()
vae = AutoencoderKL.from_pretrained(base, subfolder="vae").requires_grad_(False)
models = {"unet": unet, "text_encoder": text_encoder, "vae": vae}
torch.nn.ModuleDict(models).to(device)


def ring(colour: str, radius: int) -> dict[str, torch.Tensor]:
    image = Image.new("RGB", (32, 32))
    ImageDraw.Draw(image).circle((16, 16), radius, outline=colour, width=3)
    pixels = torch.tensor(bytearray(image.tobytes())).view(32, 32, 3).permute(2, 0, 1) / 127.5 - 1
    tokens = tokenizer(f"a {colour} ring", padding="max_length", truncation=True, return_tensors="pt").input_ids[0]
    return {"pixels": pixels, "tokens": tokens}


shapes = itertools.product(["red", "green", "blue", "yellow", "white"], range(8, 13))
dataset = [ring(*shape) | {"index": index} for index, shape in enumerate(shapes)]
parameters = [*unet.parameters(), *text_encoder.parameters()]
optimizer = torch.optim.AdamW(parameters, lr=1e-4, eps=1e-6)
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)
loader = DataLoader(dataset, batch_size=8, shuffle=True)

while warmup.last_epoch < steps:
    for batch in loader:
        step = warmup.last_epoch + 1
        # Each sample has its own generator, so its noise does not depend on which rows are beside it.
        generators = [torch.Generator().manual_seed(step * len(dataset) + index) for index in batch["index"].tolist()]
        latents = vae.encode(batch["pixels"].to(device)).latent_dist.sample(generators) * vae.config.scaling_factor
        noise = torch.stack([torch.randn(latents.shape[1:], generator=each) for each in generators]).to(device)
        timesteps = torch.cat([torch.randint(1000, (1,), generator=each) for each in generators]).to(device)
        text = text_encoder(batch["tokens"].to(device)).last_hidden_state
        prediction = unet(noise_schedule.add_noise(latents, noise, timesteps), timesteps, text).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        warmup.step()
        print(f"step {step}: loss {loss.item():.7f}")
        if step == steps:
            break

for name in ("unet", "text_encoder"):
    models[name].save_pretrained(f"{output}/{name}")
