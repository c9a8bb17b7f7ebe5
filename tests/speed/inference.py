"""Pretrained models against transformers, through analyze.py and through `bamboo.load`."""

import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from support.commands import ROOT, build_argv
from support.datasets import read_speeches
lazy import transformers as hf

import bamboo
from bamboo.images.decoding import read_image
from speed.photos import prepare_photo_dataset, prepare_photo_paths
from speed.processes import measure_peak_memory_gib
from speed.stages import BERT_BASE
from speed.timing import call_main_silently, compare_functions

VIT_BASE = "google/vit-base-patch16-224"
MAE_BASE = "facebook/vit-mae-base"
ANALYSIS_SAMPLE_COUNT = 32


def benchmark_analysis(cfg, temporary_directory):
    """Time Figure 1 of two pretrained models, from starting Python to its exit."""
    model_names = [VIT_BASE, MAE_BASE]
    dataset_directory = prepare_photo_dataset(cfg, temporary_directory)
    bamboo_argv = build_argv(
        ROOT / "analyze.py",
        "figure1",
        *model_names,
        data=dataset_directory,
        samples=ANALYSIS_SAMPLE_COUNT,
        out=temporary_directory,
        device="cpu",
    )
    peer_argv = build_argv(
        "-m", "speed.analysis_peer", dataset_directory, ANALYSIS_SAMPLE_COUNT, *model_names
    )
    peaks_by_name = defaultdict(list)

    def run_command(name, argv):
        peaks_by_name[name].append(measure_peak_memory_gib(*argv))

    commands = {
        "Bamboo": partial(run_command, "Bamboo", bamboo_argv),
        "transformers": partial(run_command, "transformers", peer_argv),
    }
    compare_functions(f"\nfigure1, {ANALYSIS_SAMPLE_COUNT} photos", commands)
    cells = [f"{name} {max(peaks):.2f} GiB" for name, peaks in peaks_by_name.items()]
    print("peak memory", *cells, sep=" | ")


def compare_model_methods(name, model_input):
    """Time `layers` and `attention` with their preprocessing, on a text or an image's Path."""
    is_image = isinstance(model_input, Path)
    processor_class = hf.AutoImageProcessor if is_image else hf.AutoTokenizer
    processor = processor_class.from_pretrained(name)
    fused_model = hf.AutoModel.from_pretrained(name)
    unfused_model = hf.AutoModel.from_pretrained(name, attn_implementation="eager")
    bamboo_model = bamboo.load(name, "cpu")

    @torch.inference_mode()
    def run_transformers(model, **output_options):
        decoded_input = read_image(model_input) if is_image else model_input
        model(**processor(decoded_input, return_tensors="pt"), **output_options)

    title = f"{Path(name).name}, {len(bamboo_model.tokens(model_input))} tokens"
    layer_functions = {
        "Bamboo": partial(bamboo_model.layers, model_input),
        "transformers": partial(run_transformers, fused_model, output_hidden_states=True),
    }
    compare_functions(f"{title}: layers", layer_functions, round_count=9)
    attention_functions = {
        "Bamboo": partial(bamboo_model.attention, model_input),
        "transformers": partial(run_transformers, unfused_model, output_attentions=True),
    }
    compare_functions(f"{title}: attention", attention_functions, round_count=9)


def run_in_new_interpreter(code):
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)


def compare_cold_starts():
    text = "a fine film"
    bamboo_code = f"import bamboo; bamboo.load({BERT_BASE!r}, 'cpu').layers({text!r})"
    pipeline_code = f"transformers.pipeline('feature-extraction', {BERT_BASE!r})"
    transformers_code = f"import transformers; {pipeline_code}({text!r})"
    functions = {
        "Bamboo": partial(run_in_new_interpreter, bamboo_code),
        "transformers": partial(run_in_new_interpreter, transformers_code),
    }
    compare_functions("From starting Python to a result", functions)


def benchmark_python_api(cfg, temporary_directory):
    hf.logging.set_verbosity_error()
    text = read_speeches(2000)
    photo_path = prepare_photo_paths(cfg, temporary_directory)[0]
    included_model = temporary_directory / "text-masked"
    call_main_silently("bamboo/commands/export.py", "included:text-masked", out=included_model)

    compare_model_methods(included_model, text[:60])
    compare_model_methods(BERT_BASE, text[:100])
    compare_model_methods(BERT_BASE, text)
    compare_model_methods(VIT_BASE, photo_path)
    compare_cold_starts()
