"""A flag that a command would ignore is an error."""

import pytest
from support.commands import call_main, get_user_error

EVALUATION = ["finetune.py", "--init", "included:vit", "--eval-only"]
PROBE = ["finetune.py", "--init", "included:mae", "--probe"]


@pytest.mark.parametrize(
    ("command", "flag_argv"),
    [
        (EVALUATION, ["--steps", "5"]),
        (EVALUATION, ["--lr", "1"]),
        (EVALUATION, ["--mixup", "1"]),
        (EVALUATION, ["--precision", "bf16"]),
        (EVALUATION, ["--pixels", "imagenet"]),
        (PROBE, ["--layer-decay", "0.5"]),
        (PROBE, ["--drop-path", "0.5"]),
        (PROBE, ["--shrink-branches"]),
        (["pretrain_mae.py"], ["--pixels", "imagenet"]),
        (["pretrain_mae.py", "--init", "included:mae"], ["--shrink-branches"]),
        (["pretrain_bert.py", "--objective", "causal"], ["--mask-ratio", "0.2"]),
        (["train_vit.py", "--optimizer", "lion"], ["--beta2", "0.9"]),
        (["analyze.py", "figure2"], ["--samples", "4"]),
        (["analyze.py", "figure1"], ["--sentence", "a fine film"]),
        (["analyze.py", "figure1", "included:text-masked"], ["--data", "."]),
        (["analyze.py", "tokens"], ["--samples", "4"]),
    ],
    ids=lambda argv: " ".join(argv),
)
def test_ignored_flag_is_rejected(command, flag_argv):
    message = get_user_error(call_main, *command, *flag_argv)

    assert flag_argv[0] in message
