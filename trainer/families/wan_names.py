"""What the original implementation of Wan, and so ComfyUI, calls the layers of its transformer."""

from trainer.models.lora_names import embedder, originals_from

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_OF_IMAGES = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
ORIGINALS = originals_from(
    {
        **embedder(("time_embedding.0", "time_embedding.2"), "condition_embedder.time_embedder"),
        **embedder(("text_embedding.0", "text_embedding.2"), "condition_embedder.text_embedder"),
        "time_projection.1": "condition_embedder.time_proj",
        "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
        "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
        "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
        "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
    },
    {
        ("blocks", "blocks"): {
            **{f"self_attn.{original}": f"attn1.{own}" for original, own in _ATTENTION.items()},
            **{f"cross_attn.{original}": f"attn2.{own}" for original, own in (_ATTENTION | _OF_IMAGES).items()},
            "ffn.0": "ffn.net.0.proj",
            "ffn.2": "ffn.net.2",
            "norm3": "norm2",
            "modulation": "scale_shift_table",
        }
    },
)
