"""Bamboo without the `hub` extra, and the Hub runs that format 1 stored."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from support.commands import ROOT, call_main, get_user_error, run_python
from support.runs import read_result

import bamboo

STORED_DIRECTORY = ROOT / "tests/stored/format1-hub"
EXPECTED_RUNS = json.loads((STORED_DIRECTORY / "expected.json").read_text())
WITHOUT_EXTRA_PROGRAM = """
import json, sys
sys.modules.update(dict.fromkeys(["huggingface_hub", "safetensors", "tokenizers"]))
import bamboo, finetune, pretrain_bert
from bamboo.commands import export

pretrain_bert.main("--data corpus.txt --depth 1 --width 8 --length 16 --steps 1 --out own")
finetune.main("--init own --data texts.csv --steps 1 --out classifier")
bamboo.load("classifier").predict("the film")
bamboo.load("checkpoints/bert.pt").predict("the film")

messages = []
for function in [
    lambda: bamboo.load("org/name"),
    lambda: bamboo.load("bert"),
    lambda: bamboo.load("bert/model.safetensors"),
    lambda: bamboo.load("checkpoints/gpt2.pt").predict("the film"),
    lambda: pretrain_bert.main("--data corpus.txt --vocabulary bert"),
    lambda: export.main(["own", "--out", "exported"]),
]:
    try:
        function()
    except bamboo.UserError as error:
        messages.append(str(error))
print(json.dumps(messages))
"""


@pytest.fixture(autouse=True)
def copy_stored_files():
    shutil.copytree(STORED_DIRECTORY / "inputs", ".", dirs_exist_ok=True)
    shutil.copytree(STORED_DIRECTORY / "checkpoints", "checkpoints")


def resume_stored_run(name, **flags):
    Path("run").mkdir(exist_ok=True)
    shutil.copy(f"checkpoints/{name}.pt", "run/checkpoint.pt")
    return call_main(*EXPECTED_RUNS[name]["command"].split(), out="run", resume=True, **flags)


def test_only_hub_features_need_the_extra(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    process = run_python("-c", WITHOUT_EXTRA_PROGRAM, cwd=tmp_path)

    messages = json.loads(process.stdout.splitlines()[-1])
    assert len(messages) == 6
    assert all(".[hub]" in message and "\n" not in message for message in messages)
    assert not Path("exported").exists()


def test_requirements_file_lists_the_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    lines = (ROOT / "requirements-hub.txt").read_text().splitlines()

    requirements = [line for line in lines if not line.startswith("#")]
    assert requirements == project["optional-dependencies"]["hub"]


@pytest.mark.parametrize("name", EXPECTED_RUNS)
def test_stored_run_resumes_to_its_result(name):
    output_directory = resume_stored_run(name)

    actual = read_result(output_directory)["val_loss"]
    assert actual == pytest.approx(EXPECTED_RUNS[name]["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "flag", "value"), [("learned-vocabulary", "vocabulary", 64), ("gpt2", "init", "bert")]
)
def test_stored_run_rejects_other_input(name, flag, value):
    assert f"--{flag}" in get_user_error(resume_stored_run, name, **{flag: value})


def test_stored_tokenizers_keep_their_tokens():
    byte_pair_model = bamboo.load("checkpoints/gpt2.pt")
    wordpiece_model = bamboo.load("checkpoints/learned-vocabulary.pt")

    assert byte_pair_model.tokens("<|endoftext|>") == ["<|endoftext|>"]
    assert "".join(byte_pair_model.tokens("the film")) == "the film"
    assert wordpiece_model.tokens("फूल") == wordpiece_model.tokens("फल")
