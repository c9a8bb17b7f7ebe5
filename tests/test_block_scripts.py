"""The training scripts and analyze.py with each --block of bamboo/blocks/."""

import csv

import pytest
import torch
from support.commands import build_argv, call_main, get_user_error, interrupt_run, train
from support.runs import assert_same_weights, read_checkpoint, read_log, read_result

import pretrain_mae
from bamboo.blocks.registry import ENCODER_BLOCKS

# The script and the flags of each objective
OBJECTIVES = {
    "vit": ("train_vit.py", {"mixup": 0}),
    "mae": ("pretrain_mae.py", {}),
    "masked": ("pretrain_bert.py", {"vocabulary": 300, "length": 16}),
    "causal": ("pretrain_bert.py", {"vocabulary": 300, "length": 16, "objective": "causal"}),
}


@pytest.mark.parametrize("block", ENCODER_BLOCKS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_block_learns_resumes_and_finetunes(images_path, corpus_path, tmp_path, block, objective):
    script, objective_flags = OBJECTIVES[objective]
    pretraining_data = images_path
    labeled_data = images_path
    if script == "pretrain_bert.py":
        pretraining_data = corpus_path
        labeled_data = tmp_path / "labeled.csv"
        rows = [f"a {index},{index % 2}\n" for index in range(30)]
        labeled_data.write_text("text,label\n" + "".join(rows))
    flags = dict(objective_flags, data=pretraining_data, block=block)
    flags |= {"lr": 0.02, "batch_size": 16, "save_every": 20}

    untrained = train(script, tmp_path / "untrained", **flags, steps=0)
    trained = train(script, tmp_path / "trained", **flags, steps=40)

    assert read_result(trained)["val_loss"] < 0.95 * read_result(untrained)["val_loss"]
    trained_weights = read_checkpoint(trained)["model"]
    for name, initial_weight in read_checkpoint(untrained)["model"].items():
        if ".blocks." in name:
            assert not trained_weights[name].equal(initial_weight), name

    interrupt_run(script, tmp_path / "resumed", 22, **flags, steps=40)
    resumed = train(script, tmp_path / "resumed", **flags, steps=40)

    assert_same_weights(resumed, trained)
    assert read_log(resumed) == read_log(trained)

    finetuned = train("finetune.py", tmp_path / "tuned", init=trained, data=labeled_data, steps=2)

    assert read_checkpoint(finetuned)["config"]["block"] == block


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_crate_decoder_is_rejected_as_encoder_block(images_path, corpus_path, tmp_path, objective):
    """test_block_learns_resumes_and_finetunes runs the same commands with --block crate."""
    script, flags = OBJECTIVES[objective]
    data_path = corpus_path if script == "pretrain_bert.py" else images_path

    message = get_user_error(train, script, None, **flags, data=data_path, block="crate-decoder")

    assert "--block crate-decoder" in message
    assert not any(tmp_path.iterdir())


def test_post_norm_is_rejected_for_nonstandard_block(images_path):
    flags = {"data": images_path, "block": "sas", "steps": 0}

    message = get_user_error(train, "train_vit.py", None, **flags, norm="post")

    assert "--norm post" in message
    assert "--block sas" in message
    train("train_vit.py", None, **flags, norm="pre")


def test_train_vit_builds_published_crate_classifier(images_path, tmp_path):
    flags = dict(recipe="paper", depth=12, width=384, steps=0, tuning=True)
    published_parameter_count = 6_090_856  # with 1,000 classes, where this data has 10

    train("train_vit.py", tmp_path, **flags, data=images_path, block="crate")

    assert read_result(tmp_path)["parameters"] == published_parameter_count - 990 * (384 + 1)
    assert read_checkpoint(tmp_path)["pool"] == "class"


@pytest.fixture(scope="module")
def crate_mae_run(images_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("crate-mae")
    return train("pretrain_mae.py", output_directory, data=images_path, block="crate")


def test_crate_mae_decoder_mirrors_encoder(crate_mae_run):
    checkpoint = read_checkpoint(crate_mae_run)

    assert checkpoint["decoder"]["depth"] == 2
    assert checkpoint["decoder"]["width"] == 16
    assert checkpoint["decoder"]["block"] == "crate-decoder"
    assert checkpoint["config"]["sparsity"] == 0.5
    assert "decoder_embed.weight" not in checkpoint["model"]


def test_crate_mae_encoder_takes_mask_tokens_but_no_masked_pixels(crate_mae_run):
    cfg, init = pretrain_mae.parse_settings(build_argv(init=crate_mae_run))
    mae = pretrain_mae.load_mae(cfg, init)
    sequence_lengths = []
    mae.encoder.transformer.register_forward_pre_hook(
        lambda module, inputs: sequence_lengths.append(inputs[0].shape[1])
    )
    # The top half of the image is visible.
    visible_indices, masked_indices = mae.split_patches(torch.arange(16.0)[None])
    images = torch.randn(1, 1, 28, 28)
    edited_images = images.clone()
    edited_images[:, :, 14:] = torch.randn(1, 1, 14, 28)

    expected = mae.predict_patches(images, visible_indices, masked_indices)
    actual = mae.predict_patches(edited_images, visible_indices, masked_indices)

    assert actual.equal(expected)
    assert sequence_lengths == [1 + 16, 1 + 16]


def test_crate_mae_is_restored_exactly_by_init(images_path, crate_mae_run, tmp_path):
    restored = train("pretrain_mae.py", tmp_path, data=images_path, init=crate_mae_run, steps=0)

    assert read_result(restored)["val_loss"] == read_result(crate_mae_run)["val_loss"]


@pytest.mark.parametrize(
    ("block", "supported_figures", "names_by_unsupported_figure"),
    [
        pytest.param(
            "parallel", ["figure2", "bound"], {"gains": "--block", "crate": "MSSA"}, id="parallel"
        ),
        pytest.param(
            "value-skipinit", ["figure2", "gains"], {"bound": "Attention"}, id="value-skipinit"
        ),
        pytest.param("sas-p", ["gains"], {"figure2": "W_V"}, id="sas-p"),
        pytest.param("crate", ["crate"], {"figure2": "W_Q"}, id="crate"),
    ],
)
def test_analyze_draws_figure_or_names_what_block_lacks(
    images_path, tmp_path, block, supported_figures, names_by_unsupported_figure
):
    run_directory = train("train_vit.py", tmp_path / "run", data=images_path, block=block)

    def draw_figure(figure):
        flags = dict(out=tmp_path, labels=["a", "b"])
        if figure not in ("figure2", "gains"):  # these read only the weights
            flags |= dict(data=images_path, samples=4)
        call_main("analyze.py", figure, run_directory, run_directory, **flags)

    for figure in ["figure1", *supported_figures]:
        draw_figure(figure)
        assert (tmp_path / f"{figure}.png").exists()
    for figure, expected_name in names_by_unsupported_figure.items():
        assert expected_name in get_user_error(draw_figure, figure)
        assert not (tmp_path / f"{figure}.png").exists()

    if "gains" in supported_figures:
        with open(tmp_path / "gains.csv") as file:
            values = {(row["layer"], row["measure"]): row["value"] for row in csv.DictReader(file)}
        weights = read_checkpoint(run_directory)["model"]
        beta = weights["encoder.transformer.blocks.1.attention.beta"]
        assert float(values["2", "beta"]) == pytest.approx(beta.mean().item())
