"""Bamboo replaces, deletes and hides the files that it wrote, and no others."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from support.commands import call_main, get_user_error, interrupt_run, train

from bamboo.files import get_partial_path, walk_files
from bamboo.output_record import RECORD_NAME
from bamboo.outputs import delete_outputs, list_outputs, open_output, write_output_text

USER_DATA = b"user data"
OUT = Path("out")


def write_user_files(*names):
    OUT.mkdir(exist_ok=True)
    for name in names:
        (OUT / name).write_bytes(USER_DATA)


def assert_only_user_file(name):
    assert [path.name for path in OUT.glob("[!.]*")] == [name]
    assert (OUT / name).read_bytes() == USER_DATA


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint.pt",
        "log.jsonl",
        "result.json",
        "loss.png",
        "smoothing.csv",
        "reconstruction.svg",
    ],
)
def test_run_stops_before_training_if_user_file_has_output_name(images_path, name):
    write_user_files(name)

    message = get_user_error(train, "pretrain_mae.py", OUT, data=images_path, watch=True)

    assert name in message
    assert_only_user_file(name)


@pytest.mark.parametrize(
    ("command", "flags", "name"),
    [
        (["analyze.py"], {}, "tokens-text.svg"),
        (["analyze.py", "figure3"], {}, "figure3_outliers.png"),
        (["analyze.py", "sheet"], {}, "sheet.csv"),
        (["examples/maskcut.py", "included:vit"], {}, "maskcut.csv"),
        (["examples/maskcut.py", "included:vit"], {"scenes": 1}, "maskcut.png"),
        (["bamboo/studies/study.py"], {}, "figure3.png"),
        (["bamboo/studies/study.py"], {"depths": [1, 2]}, "figure5.csv"),
        (["bamboo/studies/study.py"], {"text": True}, "report.md"),
        (["bamboo/studies/map.py"], {}, "results.csv"),
        (["bamboo/studies/blocks.py"], {}, "tuning.csv"),
    ],
)
def test_command_stops_before_its_work_if_user_file_has_output_name(command, flags, name):
    write_user_files(name)

    message = get_user_error(call_main, *command, **flags, out=OUT)

    assert name in message
    assert_only_user_file(name)


def test_resumed_run_keeps_and_lists_user_files(images_path):
    names = ["backup.2024.partial", "checkpoint.pt.7.partial", "smoothing.csv", "training.csv"]
    write_user_files(*names)
    interrupt_run("train_vit.py", OUT, step=3, data=images_path, save_every=2)

    train("train_vit.py", OUT, data=images_path, save_every=2)

    assert sorted(walk_files(OUT)) == names
    assert all((OUT / name).read_bytes() == USER_DATA for name in names)


def test_maskcut_deletes_only_its_own_stale_pages():
    write_user_files("maskcut-2.png")
    write_output_text(OUT / "maskcut-3.svg", "stale")

    call_main("examples/maskcut.py", "included:vit", scenes=1, out=OUT)

    assert list(walk_files(OUT)) == ["maskcut-2.png"]
    assert not (OUT / "maskcut-3.svg").exists()


@pytest.mark.parametrize("name", ["results.csv", "log.jsonl"])
def test_output_that_user_replaced_is_user_file(name):
    OUT.mkdir()
    write_output_text(OUT / name, "first\n")
    write_user_files(name)

    delete_outputs(OUT, [name])
    get_user_error(write_output_text, OUT / name, "second\n")

    assert_only_user_file(name)
    assert list(walk_files(OUT)) == [name]


def test_failed_write_leaves_previous_version_replaceable():
    OUT.mkdir()
    path = OUT / "table.csv"
    write_output_text(path, "first")

    with pytest.raises(KeyboardInterrupt), open_output(path):
        assert get_partial_path(path).exists()
        assert list(walk_files(OUT)) == []
        raise KeyboardInterrupt
    write_output_text(path, "second")

    assert path.read_text() == "second"


def test_concurrent_writers_lose_no_entry():
    OUT.mkdir()
    names = sorted(f"table {index}\n.csv" for index in range(64))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_output_text(OUT / name, name), names))

    assert list_outputs(OUT) == names


def test_directory_without_record_is_recognized_by_contents(mae_run, images_path):
    shutil.copytree(mae_run, OUT)
    call_main("analyze.py", "figure1", OUT, data=images_path, samples=2, out=OUT)
    call_main("bamboo/commands/export.py", "included:text-masked", out=OUT / "export")
    for record_path in OUT.rglob(RECORD_NAME):
        record_path.unlink()
    names = ["figure2.png", "loss.csv", "report.md", "results.csv", "training.csv"]
    write_user_files(*names)
    assert sorted(walk_files(OUT)) == names

    train("pretrain_mae.py", OUT, data=images_path)
    call_main("analyze.py", "figure1", OUT, data=images_path, samples=3, out=OUT)

    assert sorted(walk_files(OUT)) == names


def test_finished_run_of_the_first_release_keeps_its_png_without_svg(mae_run, images_path):
    shutil.copytree(mae_run, OUT)
    for path in [OUT / RECORD_NAME, *OUT.glob("*.svg")]:
        path.unlink()
    Image.new("RGB", (900, 500)).save(OUT / "loss.png")

    train("pretrain_mae.py", OUT, data=images_path)

    assert list(walk_files(OUT)) == []
