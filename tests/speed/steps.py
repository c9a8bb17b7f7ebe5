"""Training throughput with the same model, loss and optimizer, so that only the code differs."""

import json
import string
from dataclasses import asdict, replace
from operator import attrgetter

from support.commands import ROOT, build_argv

from bamboo.text.tokenizers import BERT_SPECIAL_TOKENS
from speed.hardware import DEVICE, HAS_BF16, IS_CUDA
from speed.photos import prepare_photo_dataset
from speed.processes import TrainingProcess
from speed.stages import BERT_BASE, STAGES, Variant
from speed.timing import call_main_silently, measure_matmul_peak

SCRIPTS = {"mae": "pretrain_mae.py", "vit": "train_vit.py", "bert": "pretrain_bert.py"}
DEEP_SHAPE = (48, 384)  # depth and width
WIDE_SHAPE = (12, 768)
BERT_VOCABULARY_SIZE = 30_522
ROUND_COUNT = 3

get_throughput = attrgetter("median_throughput")


def list_eager_variants(stage_name):
    """Return the uncompiled peer variants to try. On a GPU the first is by far the fastest."""
    library = "timm" if stage_name == "vit" else "transformers"
    variants = [
        Variant(library, use_bf16=HAS_BF16),
        Variant(library, use_bf16=HAS_BF16, fused_attention=False),
    ]
    if IS_CUDA:
        return variants[:1]
    if HAS_BF16:
        variants.append(Variant(library, use_bf16=False))
    if stage_name == "vit":
        variants.append(Variant("transformers", use_bf16=HAS_BF16, fused_attention=False))
    return variants


def get_run_length_flags(has_fast_steps):
    """A run of 100 steps logs every step, and one of 1,000 every tenth. Neither is finished."""
    steps = 1000 if has_fast_steps else 100
    return {"steps": steps, "save_every": 10**6, "eval_every": 10**6}


def start_bamboo(script, flags):
    return TrainingProcess("Bamboo", [ROOT / script], flags, warmup_entry_count=2)


def start_peer(stage_name, variant, flags, entry_count):
    """Start a peer, and measure it once over `entry_count` log entries."""
    args = ["-m", "speed.peers", stage_name, json.dumps(asdict(variant))]
    process = TrainingProcess(str(variant), args, flags, warmup_entry_count=1)
    process.measure_throughput(entry_count)
    return process


def select_fastest_peer(stage_name, flags, entry_count):
    """Return the fastest eager variant, and the process of each variant. Only its own is alive."""
    processes = {}
    fastest_variant = None
    for variant in list_eager_variants(stage_name):
        process = start_peer(stage_name, variant, flags, entry_count)
        processes[variant] = process
        if fastest_variant is None:
            fastest_variant = variant
        elif process.median_throughput >= processes[fastest_variant].median_throughput:
            processes[fastest_variant].stop()
            fastest_variant = variant
        else:
            process.stop()
    return fastest_variant, processes


def measure_interleaved(processes, entry_count):
    """Replace the measurements of `processes` by ROUND_COUNT interleaved ones, and stop them."""
    for process in processes:
        process.throughputs.clear()
    for _ in range(ROUND_COUNT):
        for process in processes:
            process.measure_throughput(entry_count)
    for process in processes:
        process.stop()


def compare_throughput(
    title,
    stage_name,
    flags,
    *,
    has_fast_steps=IS_CUDA,
    include_compiled=not IS_CUDA,
    include_sparse_logits=False,
    init=None,
):
    """Measure Bamboo against the fastest peer, print the table, and return Bamboo's throughput.

    With `init`, Bamboo fine-tunes that model instead of running the stage's own script.
    """
    flags = flags | get_run_length_flags(has_fast_steps) | {"optimizer": "adamw", "device": DEVICE}
    entry_count = 3 if has_fast_steps else 1

    fastest_variant, peers = select_fastest_peer(stage_name, flags, entry_count)
    extra_variants = []
    if include_compiled:
        extra_variants.append(replace(fastest_variant, compiled=True))
    if include_sparse_logits:
        extra_variants.append(replace(fastest_variant, sparse_logits=True))
    for variant in extra_variants:
        peers[variant] = start_peer(stage_name, variant, flags, entry_count)

    script = "finetune.py" if init else SCRIPTS[stage_name]
    bamboo_process = start_bamboo(script, flags | {"init": init})
    running_peers = [peers[variant] for variant in (fastest_variant, *extra_variants)]
    measure_interleaved([bamboo_process, *running_peers], entry_count)

    stage = STAGES[stage_name](build_argv(**flags))
    achieved_flops = bamboo_process.median_throughput * stage.count_flops_per_example()
    peak_flops = measure_matmul_peak()
    print(
        f"\n{title}: Bamboo reaches {achieved_flops / peak_flops:.0%} "
        f"of the matmul peak of {peak_flops / 1e9:,.0f} GFLOP/s"
    )
    print_throughput_table(bamboo_process, peers.values())
    return bamboo_process.median_throughput


def print_throughput_table(bamboo_process, peers):
    for process in [bamboo_process, *sorted(peers, key=get_throughput, reverse=True)]:
        ratio = bamboo_process.median_throughput / process.median_throughput
        cells = [
            f"{process.name:42}",
            f"{process.median_throughput:9.2f} examples/s",
            f"{ratio:5.2f}x",
            f"{process.peak_memory_gib:5.2f} GiB",
            f"first log entry after {process.startup_seconds:.1f} s",
        ]
        print("", *cells, sep="  ", flush=True)


def get_paper_image_flags(dataset_directory, shape):
    """Without a random crop the photos stay in memory, so that loading time is negligible."""
    depth, width = shape
    return {
        "recipe": "paper",
        "data": dataset_directory,
        "depth": depth,
        "width": width,
        "batch_size": 128 if IS_CUDA else 8,
        "crop_area": 1,
    }


def measure_mae_throughput(flags):
    """Return the throughput of pretrain_mae.py, without a peer."""
    process = start_bamboo("pretrain_mae.py", flags | get_run_length_flags(has_fast_steps=IS_CUDA))
    process.measure_throughput(entry_count=6)
    process.stop()
    return process.median_throughput


def benchmark_mae(cfg, temporary_directory):
    """Also print the paper's Table 6: the deep shape's throughput relative to the wide one's."""
    dataset_directory = prepare_photo_dataset(cfg, temporary_directory)
    deep_flags = get_paper_image_flags(dataset_directory, DEEP_SHAPE)
    wide_flags = get_paper_image_flags(dataset_directory, WIDE_SHAPE)

    deep_throughput = compare_throughput("MAE, 48 x 384", "mae", deep_flags, include_compiled=True)
    if IS_CUDA:
        wide_throughput = measure_mae_throughput(wide_flags)
    else:
        wide_throughput = compare_throughput("MAE, 12 x 768", "mae", wide_flags)
    print(f"\n48 x 384 over 12 x 768: {deep_throughput / wide_throughput:.2f}")

    jpeg_throughput = measure_mae_throughput(deep_flags | {"crop_area": None})  # the recipe's crop
    print(f"JPEG files over images in memory: {jpeg_throughput / deep_throughput:.2f}")


def benchmark_finetuning(cfg, temporary_directory):
    dataset_directory = prepare_photo_dataset(cfg, temporary_directory)
    shapes = [DEEP_SHAPE] if IS_CUDA else [DEEP_SHAPE, WIDE_SHAPE]
    for depth, width in shapes:
        flags = get_paper_image_flags(dataset_directory, (depth, width)) | {"randaugment": 0}
        init = temporary_directory / f"vit-{depth}x{width}"
        call_main_silently("train_vit.py", **flags, steps=0, ema=0, out=init)
        compare_throughput(f"Fine-tuning, {depth} x {width}", "vit", flags, init=init)


def write_bert_sized_vocabulary(path):
    """Write a vocab.txt that needs no download. Only its size affects the cost of a step."""
    tokens = list(BERT_SPECIAL_TOKENS)
    for letter in string.ascii_lowercase:
        tokens += [letter, f"##{letter}"]
    tokens += [f"unused{index}" for index in range(BERT_VOCABULARY_SIZE - len(tokens))]
    path.write_text("\n".join(tokens))


def benchmark_bert(cfg, temporary_directory):
    vocabulary_path = temporary_directory / "vocab.txt"
    write_bert_sized_vocabulary(vocabulary_path)
    if IS_CUDA:
        batch_size_by_shape = {DEEP_SHAPE: 128}
    else:
        batch_size_by_shape = {DEEP_SHAPE: 8, (12, 128): 32}

    for (depth, width), batch_size in batch_size_by_shape.items():
        flags = {
            "recipe": "paper",
            "vocabulary": vocabulary_path,
            "next_sentence": False,
            "depth": depth,
            "width": width,
            "batch_size": batch_size,
            "dropout": 0,
        }
        title = f"BERT, {depth} x {width}"
        compare_throughput(title, "bert", flags, include_sparse_logits=not IS_CUDA)


def benchmark_quick_recipes(cfg, temporary_directory):
    for stage_name in cfg.stages:
        flags = {"widening": 0} if stage_name == "bert" else {}  # a peer has no attention window
        title = f"The quick {stage_name}, with AdamW"
        compare_throughput(title, stage_name, flags, has_fast_steps=True)


def benchmark_glue(cfg, temporary_directory):
    """Bamboo sorts 32 batches at a time by length, so its first 32 are a fair sample."""
    for task in ("sst-2", "mrpc"):
        flags = {"task": task, "data": cfg.glue, "device": DEVICE}
        flags |= get_run_length_flags(has_fast_steps=IS_CUDA)

        padded_peers = {}
        for variant in list_eager_variants("glue")[:2]:  # fused and unfused attention
            process = start_peer("glue", replace(variant, fixed_padding=True), flags, entry_count=1)
            process.stop()
            padded_peers[variant] = process

        fastest_variant = max(padded_peers, key=lambda key: padded_peers[key].median_throughput)
        dynamic_padding_peer = start_peer("glue", fastest_variant, flags, entry_count=16)
        dynamic_padding_peer.stop()

        bamboo_process = start_bamboo("finetune.py", flags | {"init": BERT_BASE})
        bamboo_process.measure_throughput(entry_count=29)  # after 3 entries that are discarded
        bamboo_process.stop()

        print(f"\nGLUE, {task}")
        print_throughput_table(bamboo_process, [dynamic_padding_peer, *padded_peers.values()])
