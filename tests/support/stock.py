"""What the stock pipelines need before they can serve as references."""


def allow_clip_skip(pipe):
    """`StableDiffusionPipeline` looks for CLIP's final norm in `text_model`, which transformers 5 has flattened."""
    if not hasattr(pipe.text_encoder, "text_model"):
        vars(pipe.text_encoder)["text_model"] = pipe.text_encoder
    return pipe
