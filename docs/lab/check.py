"""Check your answer: `python docs/lab/check.py 3`, or `measure` for step 3 of the lab."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import analyze
import model
import pretrain_mae
from bamboo.analysis.hidden_states import LabeledModel, measure_hidden_states
from bamboo.analysis.inputs import load_inputs
from bamboo.analysis.statistics import Measure

TEST_CONFIG = model.Config(depth=1, width=8, heads=2)


def require(condition: object, hint: str) -> None:
    """Exit with `hint` and status 1 unless `condition` is true."""
    if not condition:
        sys.exit(f"Incorrect: {hint}")


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)


def find_finished_run(run_name: str) -> Path:
    directory = Path("runs", run_name)
    require((directory / "result.json").exists(), f"runs/{run_name} has no finished run.")
    return directory


def read_result(run_name: str) -> dict[str, Any]:
    path = find_finished_run(run_name) / "result.json"
    return json.loads(path.read_bytes())


def read_settings(run_name: str) -> dict[str, Any]:
    return read_result(run_name)["identity"]["settings"]


def measure_last_layer(run_name: str, measure_name: str) -> float:
    """Return the mean of `measure_name` at the last layer of the model in runs/`run_name`."""
    cfg = analyze.Settings(device="cpu")
    trained_model = LabeledModel(str(find_finished_run(run_name)), run_name, cfg)
    inputs = load_inputs(trained_model, cfg)
    metrics = measure_hidden_states(trained_model, inputs, analyze.compute_measures)
    return metrics.get_curve(measure_name)[-1]


def get_student_measure(name: str) -> Measure:
    measures = {measure.__name__: measure for measure in analyze.MEASURES}
    require(name in measures, f"MEASURES in analyze.py has no function named {name}.")
    values = measures[name](torch.randn(5, 7, 3))
    require(values.shape == (5,), f"{name} must map (B, T, D) to (B,), one value per example.")
    return measures[name]


def build_student_block(name: str) -> Any:
    require(name in model.BLOCKS, f"BLOCKS in model.py has no key {name}.")
    return model.BLOCKS[name](TEST_CONFIG, 0)


def check_nearest_cosine() -> None:
    nearest_cosine = get_student_measure("nearest_cosine")

    orthogonal_states = torch.eye(4).unsqueeze(0)
    require(
        nearest_cosine(orthogonal_states).abs() < 1e-4,
        "orthogonal hidden states must give 0. Is each token its own nearest neighbor?",
    )

    opposite_states = torch.tensor([[[1.0, 0.0], [-1.0, 0.0]]])
    require(
        nearest_cosine(opposite_states) < -0.99,
        "two opposite hidden states must give -1. Did you fill the diagonal with 0?",
    )

    hidden_states = torch.randn(6, 4)  # (T, D)
    largest_similarities = []
    for index, hidden_state in enumerate(hidden_states):
        other_states = torch.cat([hidden_states[:index], hidden_states[index + 1 :]])
        similarities = F.cosine_similarity(hidden_state, other_states, dim=-1)
        largest_similarities.append(similarities.max())
    expected = torch.stack(largest_similarities).mean(dim=0, keepdim=True)
    actual = nearest_cosine(hidden_states.unsqueeze(0))
    require(
        is_close(actual, expected),
        "take the maximum of each row of compute_cosine_matrix, without the diagonal.",
    )


def check_mask_ratio() -> None:
    low_ratio = read_settings("ex1-low")["mask_ratio"]
    high_ratio = read_settings("ex1-high")["mask_ratio"]
    require(low_ratio < high_ratio, "runs/ex1-high must have the higher --mask-ratio.")

    low_ratio_loss = read_result("ex1-low")["val_loss"]
    high_ratio_loss = read_result("ex1-high")["val_loss"]
    require(low_ratio_loss < high_ratio_loss, "a higher --mask-ratio should raise val_loss.")


def check_equal_compute() -> None:
    require(read_settings("ex2-deep")["depth"] == 48, "runs/ex2-deep must have --depth 48.")

    deep_flops = read_result("ex2-deep")["flops_per_example"]
    shallow_flops = read_result("ex2-shallow")["flops_per_example"]
    ratio = deep_flops / shallow_flops
    require(
        0.85 < ratio < 1.15,
        f"the deep model costs {ratio:.2f} times the FLOPs. Try another --width.",
    )


def check_post_norm() -> None:
    changed_share = measure_last_layer("ex3-changed", "hc_share")
    default_share = measure_last_layer("ex3-default", "hc_share")
    require(read_settings("ex3-changed")["norm"] == "post", "runs/ex3-changed needs --norm post.")
    require(
        default_share > 2 * changed_share,
        f"hc_share is {changed_share:.2f} with your flag and {default_share:.2f} without it."
        " Try another flag.",
    )


def check_no_residual_block() -> None:
    block = build_student_block("no-residual")
    x = torch.randn(2, 5, TEST_CONFIG.width)
    y = block.attention(block.norm1(x), None)
    expected = y + block.mlp(block.norm2(y))
    require(is_close(block(x, None), expected), "remove only the attention's residual connection.")

    similarity = measure_last_layer("ex4", "cosine")
    require(similarity > 0.99, "the last layer's hidden states in runs/ex4 should be equal.")


def check_outlier_measure() -> None:
    cosine_with_outlier = get_student_measure("cosine_with_outlier")
    hidden_states = torch.randn(3, 16, 8)
    original_states = hidden_states.clone()
    actual = cosine_with_outlier(hidden_states)
    require(
        hidden_states.equal(original_states),
        "do not modify hidden_states in place, because the other measures use it. Clone it.",
    )

    hidden_states[:, 0] *= 30
    expected = analyze.centered_abs_cosine(hidden_states)
    require(is_close(actual, expected), "multiply the hidden state of token 0 by 30.")


def check_featscale_block() -> None:
    block = build_student_block("featscale")
    parameters = dict(block.named_parameters())
    zeros = torch.zeros(TEST_CONFIG.width)
    for name in ("low", "high"):
        is_valid = name in parameters and parameters[name].equal(zeros)
        require(is_valid, f"`{name}` must be an nn.Parameter of shape (D,), initialized to 0.")
        torch.nn.init.normal_(parameters[name])  # at 0, the block equals the standard one

    x = torch.randn(2, 5, TEST_CONFIG.width)
    y = block.attention(block.norm1(x), None)
    mean = y.mean(dim=1, keepdim=True)
    expected = x + (1 + block.low) * mean + (1 + block.high) * (y - mean)
    expected = expected + block.mlp(block.norm2(expected))
    require(is_close(block(x, None), expected), "the block's output differs from the equation.")


def check_shared_target() -> None:
    image_config = model.ImageConfig(size=8, patch=4, mean=(0,), std=(1,))
    encoder = model.ImageEncoder(TEST_CONFIG, image_config)
    mae = pretrain_mae.MAE(encoder, TEST_CONFIG, mask_ratio=0.5, normalize_targets=True)
    images = torch.randn(1, 1, 8, 8)
    noise = torch.arange(4.0).unsqueeze(0)  # masks the lower two of the four patches
    loss = mae(images, noise)

    swapped_images = images.clone()
    swapped_images[:, :, 4:] = images[:, :, 4:].roll(4, dims=3)
    swapped_loss = mae(swapped_images, noise)
    require(is_close(swapped_loss, loss), "swapping two masked patches must not change the loss.")

    changed_images = images.clone()
    changed_images[:, :, 4:] = torch.randn(4, 8)
    changed_loss = mae(changed_images, noise)
    require(not is_close(changed_loss, loss), "the loss must still depend on the masked pixels.")


def check_reduced_similarity() -> None:
    baseline_similarity = measure_last_layer("ex8-baseline", "cosine")
    similarity = measure_last_layer("ex8", "cosine")
    require(
        similarity < min(0, baseline_similarity - 0.05),
        f"the last layer's cosine is {similarity:.2f}, and the baseline's is"
        f" {baseline_similarity:.2f}.",
    )

    accuracy_drop = read_result("ex8-baseline")["score"] - read_result("ex8")["score"]
    require(
        accuracy_drop < 3,
        f"the cosine is below 0, but the accuracy dropped by {accuracy_drop:.1f} points.",
    )


CHECKS = {
    "measure": check_nearest_cosine,
    "1": check_mask_ratio,
    "2": check_equal_compute,
    "3": check_post_norm,
    "4": check_no_residual_block,
    "5": check_outlier_measure,
    "6": check_featscale_block,
    "7": check_shared_target,
    "8": check_reduced_similarity,
}


@torch.no_grad()
def main(argv: list[str]) -> None:
    if len(argv) != 1 or argv[0] not in CHECKS:
        sys.exit(__doc__)
    torch.manual_seed(0)
    CHECKS[argv[0]]()
    print("Correct.")


if __name__ == "__main__":
    main(sys.argv[1:])
