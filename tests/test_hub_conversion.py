"""Converted models against transformers: small random ones, and real ones with `-m download`."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from support.commands import call_main, get_user_error
from support.hub_models import (
    MODEL_FACTORIES,
    REAL_MAE,
    REAL_MODELS,
    REAL_VIT,
    TEXT_MODEL_CONFIG,
    assert_tokens_close,
    load_pretrained_mae,
    record_block_outputs,
    save_random_model,
    update_json,
    write_vocabulary,
)

import bamboo
from bamboo.checkpoint import UNSUPPORTED_POOL, compute_model_fingerprint
from bamboo.pretrained import load_encoder, open_checkpoint
from model import ImageEncoder


def run_image_backbone(backbone, encoder):
    """Run `backbone` on noise. Return `encoder`'s embeddings of it, and the padding mask."""
    images = torch.randn(2, *encoder.image.shape).to(backbone.dtype)
    options = {}
    if backbone.config.model_type == "vit_mae":  # keep every patch, in order
        backbone.config.mask_ratio = 0.0
        options["noise"] = torch.arange(encoder.image.grid**2).expand(2, -1)
    backbone(images, **options)
    return encoder.embed_inputs(images), torch.ones(2, len(encoder.positions), dtype=torch.bool)


def run_text_backbone(backbone, encoder):
    """Run `backbone` on random ids. Return `encoder`'s embeddings of them, and the padding mask."""
    input_ids = torch.randint(3, 300, (2, 30))
    padding_mask = torch.arange(30) < torch.tensor([[30], [17]])
    options = {}
    if encoder.segments is not None:
        options["token_type_ids"] = torch.randint(2, (2, 30))
    backbone(input_ids, attention_mask=padding_mask.long(), **options)
    return encoder.embed_inputs(input_ids, options.get("token_type_ids")), padding_mask


@torch.no_grad()
def assert_hidden_states_match(model_name, reference):
    encoder = load_encoder(open_checkpoint(model_name)).eval().to(reference.dtype)
    backbone = getattr(reference, "vision_model", reference.base_model)
    expected_outputs = record_block_outputs(backbone)
    run_backbone = run_image_backbone if isinstance(encoder, ImageEncoder) else run_text_backbone
    hidden_states, padding_mask = run_backbone(backbone, encoder)

    transformer = encoder.transformer
    attention_mask = transformer.build_attention_mask(hidden_states, padding_mask[:, None, None])
    for block, expected in zip(transformer.blocks, expected_outputs, strict=True):
        hidden_states = block(hidden_states, attention_mask)
        assert_tokens_close(hidden_states[padding_mask], expected[padding_mask])


def save_bert_encoder():
    hf.BertModel(hf.BertConfig(**TEXT_MODEL_CONFIG, intermediate_size=9)).save_pretrained("model")
    write_vocabulary("model")


def write_pooling_config(pooling_config):
    Path("model/1_Pooling").mkdir()
    Path("model/1_Pooling/config.json").write_text(json.dumps(pooling_config))


@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_hidden_states_match_transformers(kind):
    assert_hidden_states_match("model", save_random_model(kind))


@pytest.mark.download
@pytest.mark.parametrize("name", REAL_MODELS)
def test_hidden_states_match_transformers_on_real_weights(name):
    # On noise, ViT-B amplifies float32 rounding error to about the tolerance.
    reference = hf.AutoModel.from_pretrained(name).eval().double()

    assert_hidden_states_match(name, reference)


@pytest.mark.parametrize("name", ["vit", pytest.param(REAL_VIT, marks=pytest.mark.download)])
@torch.no_grad()
def test_vit_logits_match_transformers(name):
    if name == REAL_VIT:
        reference = hf.ViTForImageClassification.from_pretrained(name)
    else:
        reference = save_random_model("vit", name)

    model = bamboo.load(name, "cpu")

    images = torch.randn(2, *model.encoder.image.shape)
    assert model.checkpoint.classes == list(reference.config.id2label.values())
    assert_tokens_close(model.classifier(images), reference(images).logits)


@pytest.mark.parametrize("name", ["mae", pytest.param(REAL_MAE, marks=pytest.mark.download)])
@torch.no_grad()
def test_mae_predictions_and_loss_match_transformers(name):
    if name == REAL_MAE:
        reference = hf.ViTMAEForPreTraining.from_pretrained(name)
    else:
        reference = save_random_model("mae", name)
    mae = load_pretrained_mae(name)
    images = torch.randn(2, *mae.encoder.image.shape)
    noise = torch.rand(2, mae.patch_count)

    visible_indices, masked_indices = mae.split_patches(noise)
    predictions = mae.predict_patches(images, visible_indices, masked_indices)
    loss = mae(images, noise).mean()

    expected = reference(images, noise=noise)
    assert_tokens_close(predictions, expected.logits[torch.arange(2)[:, None], masked_indices])
    assert loss.item() == pytest.approx(expected.loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "expected_name"),
    [
        pytest.param("gpt2", {"model_type": "llama"}, "llama", id="model-type"),
        pytest.param(
            "gpt2",
            {"scale_attn_by_inverse_layer_idx": True},
            "scale_attn_by_inverse_layer_idx",
            id="attention-scale",
        ),
        pytest.param("gpt2", {"n_layer": 2}, "h.2.", id="unexpected-tensor"),
        pytest.param("gpt2", {"n_head": 5}, "5", id="indivisible-heads"),
        pytest.param("gpt2", {"n_layer": "three"}, "edited-model", id="malformed-depth"),
        pytest.param(
            "opt",
            {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
            "do_layer_norm_before",
            id="post-ln-opt",
        ),
        pytest.param("bert", {"hidden_act": "silu"}, "silu", id="activation"),
        pytest.param("vit", {"image_size": [32, 16]}, "[32, 16]", id="non-square-image"),
        pytest.param("vit", {"intermediate_size": 38}, "mlp.up.weight", id="tensor-shape"),
    ],
)
def test_unsupported_config_is_rejected(kind, changes, expected_name):
    def load_model():
        return load_encoder(open_checkpoint("edited-model"))

    save_random_model(kind, "edited-model")
    load_model()

    update_json("edited-model/config.json", **changes)

    assert expected_name in get_user_error(load_model)


@pytest.mark.parametrize("kind", ["vit", "mae", "clip-vision", "gpt2", "opt"])
def test_every_missing_tensor_is_named_in_the_error(kind):
    save_random_model(kind)
    weights_path = Path("model/model.safetensors")
    tensors = safetensors.torch.load(weights_path.read_bytes())

    for missing_name in tensors:
        remaining = {name: tensor for name, tensor in tensors.items() if name != missing_name}
        weights_path.write_bytes(safetensors.torch.save(remaining))

        name_suffix = ".".join(missing_name.split(".")[-2:])  # prefixes are normalized
        assert name_suffix in get_user_error(open_checkpoint, "model")


@pytest.mark.parametrize(
    ("extra_token", "tokenizer_config", "expected_token"),
    [
        pytest.param("A", None, "A", id="cased-vocabulary"),
        pytest.param("<S>", None, "a", id="uppercase-special-token"),
        pytest.param("A", {"do_lower_case": True}, "a", id="config-overrides-vocabulary"),
    ],
)
def test_lowercasing_follows_tokenizer_files(extra_token, tokenizer_config, expected_token):
    save_random_model("bert")
    write_vocabulary("model", [extra_token])
    if tokenizer_config:
        Path("model/tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    assert bamboo.load("model").tokens("A")[1] == expected_token


@pytest.mark.parametrize(
    ("pooling_config", "expected_pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, "mean"),
        ({"pooling_mode": "cls"}, "first"),
    ],
    ids=["mean", "cls"],
)
def test_pooling_follows_sentence_transformers_config(pooling_config, expected_pool):
    save_bert_encoder()
    write_pooling_config(pooling_config)

    assert open_checkpoint("model").pool == expected_pool


@pytest.mark.parametrize(
    "pooling_config",
    [
        {"pooling_mode_max_tokens": True},
        {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_cls_token": True},
    ],
    ids=["max", "two-modes"],
)
def test_unsupported_pooling_requires_pool_flag(pooling_config):
    save_bert_encoder()
    write_pooling_config(pooling_config)

    assert open_checkpoint("model").pool == UNSUPPORTED_POOL
    assert "--pool" in get_user_error(call_main, "finetune.py", init="model")


def test_cls_pooling_passes_the_hidden_state_unchanged():
    save_bert_encoder()
    write_pooling_config({"pooling_mode": "cls"})
    Path("texts.csv").write_text(
        "text,label\n" + "".join(f"{'a ' * n},{n % 2}\n" for n in range(1, 38))
    )
    input_ids = torch.tensor([[2, 5, 7, 3]])

    run = call_main("finetune.py", init="model", data="texts.csv", pool="class", steps=0)

    inputs = torch.stack([input_ids, torch.zeros_like(input_ids)], dim=2)
    actual = bamboo.load(run, "cpu").classifier.extract_features(inputs)
    expected = hf.BertModel.from_pretrained("model")(input_ids).last_hidden_state[:, 0]
    assert_tokens_close(actual, expected)
    call_main("finetune.py", init=run, data="texts.csv", eval_only=True)


def test_added_token_without_embedding_is_rejected():
    save_bert_encoder()
    Path("model/added_tokens.json").write_text('{"covid": 300}')
    model = bamboo.load("model")

    model.layers("a b")

    assert "covid" in get_user_error(model.layers, "a covid")


def test_bert_fingerprint_ignores_language_model_head():
    model = save_random_model("bert", "with-head")
    model.bert.save_pretrained("without-head")

    with_head = compute_model_fingerprint(open_checkpoint("with-head"))
    without_head = compute_model_fingerprint(open_checkpoint("without-head"))

    assert with_head == without_head
