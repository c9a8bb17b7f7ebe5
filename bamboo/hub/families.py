"""For each family of pretrained models, its weight names and the defaults of its config.json.

A name map goes from Bamboo's weight names to the family's. In a name, {} is a block index and *
stands for both "weight" and "bias". Names joined by + are the query, key and value projections,
which Bamboo stores as one matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

NameMap = dict[str, str]
HubConfig = dict[str, Any]  # the contents of a config.json, or of another JSON file of settings

ENCODER_BLOCKS = "encoder.transformer.blocks"
DECODER_BLOCKS = "decoder.blocks"
# transformers may omit a setting from config.json when it has its default value.
COMMON_DEFAULTS: HubConfig = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
}


@dataclass
class Family:
    """How the files of one architecture correspond to a Bamboo checkpoint."""

    backbone: NameMap
    heads: Sequence[NameMap] = ()  # each is optional: a file has all of its weights or none
    prefix: str = ""  # precedes the backbone's names in a file that has a head
    unused_pattern: str = ""  # matches the tensors that are ignored
    zero_bias_pattern: str = ""  # matches the biases that a file may omit
    transposed_pattern: str = ""  # matches the matrices stored as (in_features, out_features)
    defaults: HubConfig = field(default_factory=dict)  # override COMMON_DEFAULTS
    aliases: dict[str, str] = field(default_factory=dict)  # a common key -> this family's key
    required_settings: HubConfig = field(default_factory=dict)  # the only supported values
    config_overrides: dict[str, Any] = field(default_factory=dict)  # fields of model.Config
    pool: str = "class"
    processor_defaults: HubConfig = field(default_factory=dict)  # of preprocessor_config.json


def map_block_names(prefix: str, hub_prefix: str, layers: NameMap) -> NameMap:
    """Return the name map of a stack of blocks, given the map of the `layers` inside one block."""
    name_map = {}
    for layer, hub_layers in layers.items():
        hub_names = [f"{hub_prefix}.{{}}.{hub_layer}.*" for hub_layer in hub_layers.split("+")]
        name_map[f"{prefix}.{{}}.{layer}.*"] = "+".join(hub_names)
    return name_map


def expand_name_map(name_map: NameMap, depth: int) -> dict[str, list[str]]:
    """Return each Bamboo weight name with the one or three names that it has in the family.

    The order of the result is the order of a converted model's weights, which its fingerprint
    depends on.
    """
    expanded = {}
    for block_index in range(max(1, depth)):
        for template, hub_template in name_map.items():
            for parameter in ("weight", "bias"):
                name = template.format(block_index).replace("*", parameter)
                hub_names = hub_template.replace("{}", str(block_index)).replace("*", parameter)
                expanded[name] = hub_names.split("+")
    return expanded


VIT_LAYERS = {
    "norm1": "layernorm_before",
    "attention.qkv": "attention.attention.query+attention.attention.key+attention.attention.value",
    "attention.out": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.up": "intermediate.dense",
    "mlp.out": "output.dense",
}
VIT_ENCODER = {
    "encoder.embed.*": "embeddings.patch_embeddings.projection.*",
    "encoder.class_token": "embeddings.cls_token",
    "encoder.positions": "embeddings.position_embeddings",
    **map_block_names(ENCODER_BLOCKS, "encoder.layer", VIT_LAYERS),
}
VIT = Family(
    backbone=VIT_ENCODER | {"norm.*": "layernorm.*"},
    heads=[{"head.*": "classifier.*"}],
    prefix="vit.",
    unused_pattern=r"pooler\..*",
    required_settings={"qkv_bias": True},
)

MAE = Family(
    backbone=VIT_ENCODER | {"encoder_norm.*": "layernorm.*"},
    heads=[
        {
            "decoder_embed.*": "decoder.decoder_embed.*",
            "mask_token": "decoder.mask_token",
            "positions": "decoder.decoder_pos_embed",
            **map_block_names(DECODER_BLOCKS, "decoder.decoder_layers", VIT_LAYERS),
            "decoder_norm.*": "decoder.decoder_norm.*",
            "head.*": "decoder.decoder_pred.*",
        }
    ],
    prefix="vit.",
    defaults={
        "decoder_num_hidden_layers": 8,
        "decoder_hidden_size": 512,
        "decoder_num_attention_heads": 16,
        "decoder_intermediate_size": 2048,
        "mask_ratio": 0.75,
        "norm_pix_loss": False,
    },
    required_settings={"qkv_bias": True},
    pool="mean",
)

# BEiT is the only ViT in transformers with mean pooling, so such classifiers are exported as it.
BEIT = Family(
    backbone=VIT_ENCODER | {"norm.*": "pooler.layernorm.*"},
    heads=[{"head.*": "classifier.*"}],
    prefix="beit.",
    # A key bias adds a constant to all logits of a query, which the softmax cancels.
    zero_bias_pattern=r".*\.key\.bias",
    defaults={"use_absolute_position_embeddings": False, "layer_scale_init_value": 0.1},
    required_settings={
        "use_absolute_position_embeddings": True,
        "use_relative_position_bias": False,
        "use_shared_relative_position_bias": False,
        "layer_scale_init_value": 0.0,
        "use_mean_pooling": True,
    },
    pool="mean",
)

CLIP_LAYERS = {
    "norm1": "layer_norm1",
    "attention.qkv": "self_attn.q_proj+self_attn.k_proj+self_attn.v_proj",
    "attention.out": "self_attn.out_proj",
    "norm2": "layer_norm2",
    "mlp.up": "mlp.fc1",
    "mlp.out": "mlp.fc2",
}
CLIP = Family(
    backbone={
        "encoder.embed.*": "embeddings.patch_embedding.*",
        "encoder.class_token": "embeddings.class_embedding",
        "encoder.positions": "embeddings.position_embedding.weight",
        "encoder.input_norm.*": "pre_layrnorm.*",  # transformers spells it so
        **map_block_names(ENCODER_BLOCKS, "encoder.layers", CLIP_LAYERS),
        "norm.*": "post_layernorm.*",
    },
    prefix="vision_model.",
    unused_pattern=r"text_.*|visual_projection\.weight|logit_scale|embeddings\.position_ids",
    zero_bias_pattern=r"embeddings\.patch_embedding\.bias",
    defaults={"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32},
    config_overrides={"input_norm": True},
    processor_defaults={
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "resample": 3,
        "do_center_crop": True,
    },
)

BERT_LAYERS = {
    "norm1": "attention.output.LayerNorm",
    "attention.qkv": "attention.self.query+attention.self.key+attention.self.value",
    "attention.out": "attention.output.dense",
    "norm2": "output.LayerNorm",
    "mlp.up": "intermediate.dense",
    "mlp.out": "output.dense",
}
BERT = Family(
    backbone={
        "encoder.embed.weight": "embeddings.word_embeddings.weight",
        "encoder.positions": "embeddings.position_embeddings.weight",
        "encoder.segments.weight": "embeddings.token_type_embeddings.weight",
        "encoder.input_norm.*": "embeddings.LayerNorm.*",
        **map_block_names(ENCODER_BLOCKS, "encoder.layer", BERT_LAYERS),
    },
    heads=[
        {"pooler.*": "pooler.dense.*"},
        {
            "transform.*": "cls.predictions.transform.dense.*",
            "transform_norm.*": "cls.predictions.transform.LayerNorm.*",
            "token_bias": "cls.predictions.bias",
        },
        {"token_weight": "cls.predictions.decoder.weight"},
        {"next_sentence.*": "cls.seq_relationship.*"},
        {"head.*": "classifier.*"},
        {"span.*": "qa_outputs.*"},
    ],
    prefix="bert.",
    unused_pattern=r"embeddings\.position_ids",
    defaults={"vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2},
    required_settings={"position_embedding_type": "absolute"},
    config_overrides={"norm": "post", "input_norm": True},
)

GPT2_LAYERS = {
    "norm1": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "norm2": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.out": "mlp.c_proj",
}
GPT2 = Family(
    backbone={
        "encoder.embed.weight": "wte.weight",
        "encoder.positions": "wpe.weight",
        **map_block_names(ENCODER_BLOCKS, "h", GPT2_LAYERS),
        "norm.*": "ln_f.*",
    },
    heads=[{"token_weight": "lm_head.weight"}],
    prefix="transformer.",
    unused_pattern=r"h\.\d+\.attn\.(masked_)?bias",  # these buffers hold the causal mask
    transposed_pattern=r".*\.c_\w+\.weight",
    defaults={
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-5,
        "intermediate_size": None,  # 4 x hidden_size
        "vocab_size": 50257,
        "max_position_embeddings": 1024,
    },
    aliases={
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "intermediate_size": "n_inner",
        "hidden_act": "activation_function",
        "layer_norm_eps": "layer_norm_epsilon",
        "max_position_embeddings": "n_positions",
    },
    required_settings={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    config_overrides={"causal": True},
    pool="mean",
)

OPT_LAYERS = {
    "norm1": "self_attn_layer_norm",
    "attention.qkv": "self_attn.q_proj+self_attn.k_proj+self_attn.v_proj",
    "attention.out": "self_attn.out_proj",
    "norm2": "final_layer_norm",
    "mlp.up": "fc1",
    "mlp.out": "fc2",
}
OPT = Family(
    backbone={
        "encoder.embed.weight": "decoder.embed_tokens.weight",
        "encoder.positions": "decoder.embed_positions.weight",
        **map_block_names(ENCODER_BLOCKS, "decoder.layers", OPT_LAYERS),
        "norm.*": "decoder.final_layer_norm.*",
    },
    heads=[{"token_weight": "lm_head.weight"}],
    prefix="model.",
    unused_pattern=r"decoder\.version",
    defaults={
        "hidden_act": "relu",
        "layer_norm_eps": 1e-5,
        "vocab_size": 50272,
        "max_position_embeddings": 2048,
        "first_position": 2,  # the first two rows of the position embedding are never used
    },
    aliases={"intermediate_size": "ffn_dim", "hidden_act": "activation_function"},
    # This excludes OPT-350m, which also projects its embeddings.
    required_settings={"do_layer_norm_before": True},
    config_overrides={"causal": True},
    pool="mean",
)

# The official MAE checkpoints use the names of timm's ViT.
TIMM_LAYERS = {
    "norm1": "norm1",
    "attention.qkv": "attn.qkv",
    "attention.out": "attn.proj",
    "norm2": "norm2",
    "mlp.up": "mlp.fc1",
    "mlp.out": "mlp.fc2",
}
TIMM_ENCODER = {
    "encoder.embed.*": "patch_embed.proj.*",
    "encoder.class_token": "cls_token",
    "encoder.positions": "pos_embed",
    **map_block_names(ENCODER_BLOCKS, "blocks", TIMM_LAYERS),
}
OFFICIAL_MAE = Family(
    backbone=TIMM_ENCODER | {"encoder_norm.*": "norm.*"},
    heads=[
        {
            "decoder_embed.*": "decoder_embed.*",
            "mask_token": "mask_token",
            "positions": "decoder_pos_embed",
            **map_block_names(DECODER_BLOCKS, "decoder_blocks", TIMM_LAYERS),
            "decoder_norm.*": "decoder_norm.*",
            "head.*": "decoder_pred.*",
        }
    ],
    defaults=MAE.defaults | {"layer_norm_eps": 1e-6},
    pool="mean",
)
TIMM_CLASS_POOLED = Family(
    backbone=TIMM_ENCODER | {"norm.*": "norm.*"},
    heads=[{"head.*": "head.*"}],
    defaults={"layer_norm_eps": 1e-6},
    pool="class",
)
TIMM_MEAN_POOLED = Family(
    backbone=TIMM_ENCODER | {"norm.*": "fc_norm.*"},
    heads=[{"head.*": "head.*"}],
    defaults={"layer_norm_eps": 1e-6},
    pool="mean",
)

FAMILIES = {  # by the model_type in config.json
    "vit": VIT,
    "vit_mae": MAE,
    "beit": BEIT,
    "clip": CLIP,
    "clip_vision_model": CLIP,
    "bert": BERT,
    "gpt2": GPT2,
    "opt": OPT,
}
ACTIVATION_NAMES = {  # the hidden_act in config.json -> a key of model.ACTIVATIONS
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "quick_gelu": "sigmoid_gelu",
    "relu": "relu",
}
NAME_VARIANTS = {  # a spelling in other releases of transformers -> the spelling above
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "decoder.decoder_encoder.layer.": "decoder.decoder_layers.",
}
