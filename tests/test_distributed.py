"""Gradient accumulation and data parallelism, on one node and on two."""

import os
import signal

import pytest
from support.commands import (
    EXACT_FLAGS,
    RANDOM_AUGMENTATION_FLAGS,
    TINY_FLAGS,
    interrupt_run,
    list_child_pids,
    run_python,
    start_python,
    train,
)
from support.datasets import make_image_names, write_images
from support.ranks import Job, find_free_port
from support.runs import (
    assert_equivalent_training,
    assert_same_weights,
    count_log_entries,
    read_checkpoint,
    read_log,
    read_result,
    wait_for_log_entries,
)

TORCHRUN = ["-m", "torch.distributed.run"]


def start_node(node_rank, port, script, **flags):
    """Start torchrun as one of two nodes, both on this machine."""
    launcher = [*TORCHRUN, "--nnodes", 2, "--node-rank", node_rank]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    return start_python(*launcher, script, **flags)


@pytest.mark.parametrize(
    ("script", "script_flags"),
    [("pretrain_mae.py", {}), ("train_vit.py", {"mixup": 0})],
    ids=["mae", "vit"],
)
def test_gradient_accumulation_and_two_ranks_match_single_batch(
    images_path, tmp_path, script, script_flags
):
    flags = EXACT_FLAGS | RANDOM_AUGMENTATION_FLAGS | script_flags
    flags |= {"data": images_path, "drop_path": 0}
    expected = train(script, tmp_path / "single-batch", **flags)

    accumulated = train(script, tmp_path / "accumulated", **flags, micro_batch=2)
    # One rank takes 3 examples in one micro-batch, and the other takes 4 in two.
    run_python(script, ranks=2, **TINY_FLAGS | flags, micro_batch=3, out=tmp_path / "two-ranks")

    assert_equivalent_training(accumulated, expected)
    assert_equivalent_training(tmp_path / "two-ranks", expected)


@pytest.mark.slow
def test_two_nodes_match_single_process_and_only_node_0_writes(images_path, tmp_path):
    flags = dict(TINY_FLAGS | EXACT_FLAGS, data=images_path, threads=1)
    expected = train("pretrain_mae.py", tmp_path / "single-process", **flags)
    port = find_free_port()

    nodes = [
        start_node(rank, port, "pretrain_mae.py", **flags, out=tmp_path / f"node{rank}")
        for rank in range(2)
    ]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]

    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert_equivalent_training(tmp_path / "node0", expected)
    assert not (tmp_path / "node1").exists()


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_all_reduce_once_per_step(images_path, tmp_path):
    flags = TINY_FLAGS | RANDOM_AUGMENTATION_FLAGS
    flags |= {"data": images_path, "mixup": 0.8, "micro_batch": 2, "save_every": 3}

    run_python("tests/support/two_ranks.py", ranks=2, **flags, out=tmp_path)

    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert int((tmp_path / "all_reduce_count").read_text()) == TINY_FLAGS["steps"]


@pytest.mark.slow
def test_evaluation_does_not_depend_on_world_size(images_path, vit_run, tmp_path):
    # The 101 examples make two micro-batches of up to 64, so the third rank gets none.
    flags = dict(init=vit_run, eval_only=True, data=images_path, micro_batch=64, device="cpu")

    run_python("finetune.py", ranks=3, **flags, out=tmp_path)

    actual = read_result(tmp_path)
    expected = read_result(vit_run)
    assert actual["examples"] == 101
    assert actual["score"] == expected["score"]
    assert actual["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-6)


def test_run_resumes_with_larger_and_then_smaller_world_size(images_path, tmp_path):
    flags = dict(EXACT_FLAGS, data=images_path, mixup=0, steps=90, save_every=1, resume=True)
    uninterrupted = train("train_vit.py", tmp_path / "uninterrupted", **flags)
    resumed = tmp_path / "resumed"
    interrupt_run("train_vit.py", resumed, 2, **flags)

    job = Job("train_vit.py", ranks=2, **TINY_FLAGS | flags, out=resumed)
    job.wait_until(lambda: count_log_entries(resumed) > 4)
    job.send_signal(signal.SIGTERM)

    assert job.wait_for_exit() == [128 + signal.SIGTERM] * 2
    assert 4 < read_checkpoint(resumed)["step"] < 90

    train("train_vit.py", resumed, **flags)

    expected_loss = read_result(uninterrupted)["val_loss"]
    assert read_result(resumed)["val_loss"] == pytest.approx(expected_loss, rel=1e-3)
    assert [entry["step"] for entry in read_log(resumed)] == list(range(1, 91))


@pytest.mark.slow
def test_divergence_stops_all_ranks_with_one_error(images_path, tmp_path):
    flags = dict(TINY_FLAGS, data=images_path, lr=1e30, save_every=1, out=tmp_path)

    process = run_python("pretrain_mae.py", ranks=2, check=False, **flags)

    assert process.returncode != 0
    error_lines = [line for line in process.stderr.splitlines() if line.startswith("error:")]
    assert len(error_lines) == 1
    assert "--lr" in error_lines[0]
    for tensor in read_checkpoint(tmp_path)["model"].values():
        assert tensor.isfinite().all()


@pytest.mark.slow
def test_failure_of_one_node_stops_the_other_and_names_its_cause(tmp_path):
    names = make_image_names("train/a", "train/b", "val/a", "val/b")
    data_directories = [write_images(tmp_path / f"copy{rank}", names) for rank in range(2)]
    flags = dict(TINY_FLAGS, steps=3000, crop_area=0.5, threads=1, workers=0, out=tmp_path / "run")
    port = find_free_port()
    nodes = [
        start_node(rank, port, "train_vit.py", **flags, data=data_directories[rank])
        for rank in range(2)
    ]
    wait_for_log_entries(tmp_path / "run", nodes[0])

    data_directories[1].rename(tmp_path / "unmounted")
    outputs = [node.communicate(timeout=100)[0] for node in nodes]

    assert all(node.returncode != 0 for node in nodes)
    (error_line,) = [line for line in outputs[0].splitlines() if line.startswith("error:")]
    assert "rank 1" in error_line
    assert str(data_directories[1]) in error_line


@pytest.mark.slow
def test_torchrun_restart_resumes_after_a_rank_is_killed(images_path, tmp_path):
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1]
    flags = dict(TINY_FLAGS, data=images_path, steps=200, save_every=2, out=tmp_path)
    process = start_python(*launcher, "train_vit.py", **flags)
    wait_for_log_entries(tmp_path, process, count=3)
    log_path = tmp_path / "log.jsonl"
    first_line = log_path.read_text().splitlines()[0]

    os.kill(list_child_pids(process.pid)[0], signal.SIGKILL)
    assert not (tmp_path / "result.json").exists()
    output, _ = process.communicate(timeout=100)

    assert process.returncode == 0, output
    assert read_checkpoint(tmp_path)["step"] == 200
    # A run that started again from step 0 would have logged other timings.
    assert log_path.read_text().splitlines()[0] == first_line
