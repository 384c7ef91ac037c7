"""Tiny random vision, audio, vision-language and diffusion models, each with the arguments of one call."""

import copy
import importlib
import importlib.util
from typing import Any, NamedTuple

import torch
from surveys.families import disturbed


class Entry(NamedTuple):
    library: str
    class_name: str
    config: dict[str, Any]
    inputs: dict[str, Any]
    """A tuple stands for random numbers of that shape."""
    is_pre_ln: bool = True


def _transformers(class_name: str, config: dict[str, Any], inputs: dict[str, Any], is_pre_ln: bool = True) -> Entry:
    return Entry("transformers", class_name, config, inputs | {"output_hidden_states": True}, is_pre_ln)


def _timm(class_name: str, **config: Any) -> Entry:
    return Entry("timm", class_name, config | {"img_size": 32, "num_classes": 5}, {"x": (2, 3, 32, 32)})


def _whisper_sizes(*parts: str) -> dict[str, int]:
    sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 48}
    return {f"{part}_{key}": size for part in parts for key, size in sizes.items()}


STACK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION, TEXT = STACK | {"image_size": 32, "patch_size": 16}, STACK | TOKENS
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
TOWERS = {"vision_config": VISION, "text_config": TEXT}
STAGES = {"hidden_sizes": [16, 32], "depths": [2, 2]}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2]}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
WHISPER = TOKENS | _whisper_sizes("encoder", "decoder") | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 6}
WAVES = STACK | {"conv_dim": [16, 16], "conv_stride": [4, 4], "conv_kernel": [8, 8], "layerdrop": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
WEIGHTED, STABLE = {"use_weighted_layer_sum": True}, {"do_stable_layer_norm": True}
WITH_IMAGES = {"vision_config": VISION, "text_config": DECODER, "image_token_index": 3}
QWEN = {
    "vision_config": {"depth": 3, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
    "text_config": DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "image_token_id": 3,
}
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 16, "attention_head_dim": 2}
UNET |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "transformer_layers_per_block": 2}
UNET |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
DIT = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
JOINT = DIT | {"joint_attention_dim": 16, "pooled_projection_dim": 16}

IDS = torch.tensor([[1, 3, 3, 3, 3, 9, 2], [1, 3, 3, 3, 3, 7, 2]])  # The 3s stand for the patches of an image.
IMAGE, SOUND, MELS = {"pixel_values": (2, 3, 32, 32)}, {"input_values": (2, 160)}, {"input_features": (2, 8, 12)}
CAPTIONED = IMAGE | {"input_ids": IDS}
PATCHES = {"input_ids": IDS, "pixel_values": (32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
TIME = {"timestep": torch.tensor([3, 500])}
LATENTS, PROMPT = TIME | {"hidden_states": (2, 4, 8, 8)}, {"encoder_hidden_states": (2, 5, 16)}
POOLED = PROMPT | {"pooled_projections": (2, 16)}

MODELS = {
    "ViT": _transformers("ViTForImageClassification", VISION, IMAGE),
    "DeiT": _transformers("DeiTForImageClassificationWithTeacher", VISION, IMAGE),
    "BEiT": _transformers("BeitForImageClassification", VISION, IMAGE),
    "DINOv2": _transformers("Dinov2Model", VISION | {"layerscale_value": 0.2}, IMAGE),
    "DINOv2 backbone": _transformers("Dinov2Backbone", VISION | {"out_indices": [1, 3]}, IMAGE),
    "Swin": _transformers("SwinForImageClassification", SWIN | {"image_size": 32}, IMAGE),
    "SegFormer": _transformers(
        "SegformerForSemanticSegmentation", PYRAMID | {"sr_ratios": [2, 1], "num_attention_heads": [1, 2]}, IMAGE
    ),
    "PoolFormer": _transformers("PoolFormerModel", PYRAMID, IMAGE),
    "ConvNeXt": _transformers("ConvNextModel", STAGES | {"num_stages": 2}, IMAGE),
    "Whisper": _transformers(
        "WhisperForConditionalGeneration", WHISPER | {"decoder_start_token_id": 1}, MELS | {"decoder_input_ids": IDS}
    ),
    "Whisper classifier": _transformers("WhisperForAudioClassification", WHISPER | WEIGHTED, MELS),
    "Wav2Vec2": _transformers("Wav2Vec2ForCTC", WAVES, SOUND, is_pre_ln=False),
    "HuBERT": _transformers("HubertForSequenceClassification", WAVES | STABLE | WEIGHTED, SOUND),
    "WavLM": _transformers("WavLMModel", WAVES | STABLE, SOUND),
    "AST": _transformers("ASTModel", STACK | {"max_length": 36, "num_mel_bins": 26}, {"input_values": (2, 36, 26)}),
    "CLIP": _transformers("CLIPModel", TOWERS, CAPTIONED),
    "SigLIP": _transformers("SiglipModel", TOWERS, CAPTIONED),
    "BLIP": _transformers("BlipForConditionalGeneration", TOWERS, CAPTIONED, is_pre_ln=False),
    "LLaVA": _transformers("LlavaForConditionalGeneration", WITH_IMAGES, CAPTIONED),
    "PaliGemma": _transformers(
        "PaliGemmaForConditionalGeneration",
        WITH_IMAGES | {"projection_dim": 32},
        CAPTIONED | {"token_type_ids": torch.zeros_like(IDS)},
    ),
    "Qwen2-VL": _transformers(
        "Qwen2VLForConditionalGeneration", QWEN, PATCHES | {"mm_token_type_ids": IDS.eq(3).int()}
    ),
    "timm ViT": _timm("VisionTransformer", embed_dim=24, num_heads=2, depth=3, init_values=0.2),
    "timm EVA-02": _timm(
        "Eva", embed_dim=24, num_heads=2, depth=3, use_rot_pos_emb=True, swiglu_mlp=True, scale_mlp=True
    ),
    "timm Mixer": _timm("MlpMixer", patch_size=8, embed_dim=24, num_blocks=3),
    "timm Swin": _timm("SwinTransformer", **SWIN),
    "Stable Diffusion UNet": Entry("diffusers", "UNet2DConditionModel", UNET, TIME | PROMPT | {"sample": (2, 4, 8, 8)}),
    "DiT": Entry(
        "diffusers", "DiTTransformer2DModel", DIT | {"sample_size": 8}, LATENTS | {"class_labels": torch.tensor([1, 2])}
    ),
    "SD3": Entry("diffusers", "SD3Transformer2DModel", JOINT | {"caption_projection_dim": 32}, LATENTS | POOLED),
    "Flux": Entry(
        "diffusers",
        "FluxTransformer2DModel",
        JOINT | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
        TIME | POOLED | {"hidden_states": (2, 6, 4), "img_ids": (6, 3), "txt_ids": (5, 3)},
    ),
}


def installed() -> list[str]:
    return [name for name, entry in MODELS.items() if importlib.util.find_spec(entry.library)]


def tiny(name: str) -> tuple[Any, dict[str, Any]]:
    """The model in eval mode, and its arguments."""
    entry = MODELS[name]
    kind = getattr(
        importlib.import_module("timm.models" if entry.library == "timm" else entry.library), entry.class_name
    )
    config = copy.deepcopy(entry.config)
    torch.manual_seed(0)
    model = kind(kind.config_class(**config)) if entry.library == "transformers" else kind(**config)
    inputs = {key: torch.randn(value) if isinstance(value, tuple) else value for key, value in entry.inputs.items()}
    return disturbed(model), inputs
