"""Inference with pruned models from Hugging Face, on the CPU, against the dense ones.

    generate   GPT-2 at batch 1, with 50% and 70% of its blocks' weights gone
    bert       DistilBERT for SST-2 at 90%, against torch and ONNX Runtime in float32 and int8
    accuracy   the same contenders on SST's binary test roots, and the sizes of their files
    resnet     ResNet-18 with 90% gone from each convolution but the first, on 8 images of 224²
    storages   one layer in each storage, by sparsity and rows, and the fixed cost of a call

Weights are pruned by magnitude, layer by layer. For DistilBERT, --recovered takes the state_dicts that
`benchmarks/pruning.py recovery` trains, without and with --block 4, which `accuracy` needs.
"""

import argparse
import functools
import statistics
import tempfile
import time
import warnings
from copy import deepcopy
from pathlib import Path

import torch
from harness import data_file, hardware, print_table
from torch import nn

from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import to_sparse
from fastsparana.sparse.layers import SparseLinear
from fastsparana.sparse.saving.files import save_sparse

GPT2, BERT = "openai-community/gpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BASELINE = "dense, ONNX Runtime, int8"
BLOCKS = {"90% sparse": 1, "90% in blocks of 4": 4}


def medians(contenders, rounds, calls):
    """Seconds per call. The contenders take turns, and a turn's first call, which refills the caches, is not timed."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            for _ in range(calls):
                start = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def each_thread_count(args):
    for threads in args.threads:
        torch.set_num_threads(threads)
        yield threads


def generate(args):
    from transformers import AutoModelForCausalLM

    models, rows = {"dense": AutoModelForCausalLM.from_pretrained(GPT2).eval()}, []
    for sparsity in (0.5, 0.7):
        model = deepcopy(models["dense"])
        prune(model, sparsity, scope="layer", layers="transformer.h")
        models[f"{sparsity:.0%}"] = to_sparse(model, report=False)
        models[f"{sparsity:.0%}, int8"] = to_sparse(deepcopy(model), report=False, int8=True)
    prompt, options = torch.randint(50_000, (1, 8)), {"min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}
    calls = {name: functools.partial(model.generate, prompt, **options) for name, model in models.items()}
    for threads in each_thread_count(args):
        seconds = medians(calls, rounds=3, calls=1)
        speeds = [f"{seconds['dense'] / each:.2f}×" for each in list(seconds.values())[1:]]
        rows.append([threads, f"{seconds['dense'] / 16 * 1e3:.1f}", *speeds])
    print_table(["Threads", "Dense, ms a token", *list(models)[1:]], rows)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


def onnx_files(dense, folder):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    files = {"dense, ONNX Runtime": folder / "float32.onnx", BASELINE: folder / "int8.onnx"}
    plain, rounded = files.values()
    if not rounded.exists():
        ids, names = torch.randint(1000, 2000, (2, 9)), ["ids", "mask"]
        axes = {name: {0: "batch", 1: "tokens"} for name in names}
        inputs = (ids, torch.ones_like(ids).tril(7))
        torch.onnx.export(dense, inputs, plain, input_names=names, dynamic_axes=axes, dynamo=False)
        quantize_dynamic(plain, rounded, weight_type=QuantType.QInt8)
    return files


def onnx_model(file):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin through torch's turn
    session = onnxruntime.InferenceSession(file, options)
    return lambda ids, mask: torch.from_numpy(session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0])


@functools.cache
def bert_models(*recovered):
    from transformers import AutoModelForSequenceClassification

    dense = AutoModelForSequenceClassification.from_pretrained(BERT)
    models = {"dense, torch": dense}
    for (name, block), file in zip(BLOCKS.items(), recovered or (None, None), strict=True):
        sparse = deepcopy(dense)
        if file:
            sparse.load_state_dict(torch.load(file))
        else:
            prune(sparse, 0.9, scope="layer", layers="distilbert.transformer", block=block)
        models[name] = to_sparse(sparse, report=False)
        models[f"{name}, int8"] = to_sparse(deepcopy(sparse), report=False, int8=True)
    return {name: Logits(model).eval() for name, model in models.items()}


def bert_contenders(args):
    models = bert_models(*args.recovered)
    return {name: onnx_model(file) for name, file in onnx_files(models["dense, torch"], args.folder).items()} | models


def bert(args):
    header, columns = ["Model"], []
    for threads in each_thread_count(args):
        contenders = bert_contenders(args)
        for sentences, rounds, calls in ((1, 21, 5), (32, 9, 1)):
            ids = torch.randint(1000, 20_000, (sentences, 24))
            runs = {name: functools.partial(model, ids, torch.ones_like(ids)) for name, model in contenders.items()}
            seconds = medians(runs, rounds, calls)
            header.append(f"{sentences} × 24 tokens, {threads} thread(s)")
            columns.append([f"{each * 1e3:.3g} ms, {seconds[BASELINE] / each:.2f}×" for each in seconds.values()])
    print_table(header, zip(contenders, *columns, strict=True))


def accuracy(args):
    from transformers import AutoTokenizer

    from fastsparana.tree.files.sst import read_sst

    if not args.recovered:
        raise SystemExit("accuracy needs --recovered.")
    trees = sorted(read_sst(data_file("trainDevTestTrees_PTB.zip"), binary=True)[2], key=lambda tree: len(tree.words))
    tokenizer, labels = AutoTokenizer.from_pretrained(BERT), torch.tensor([tree.label == "positive" for tree in trees])
    texts = [" ".join(tree.words) for tree in trees]
    batches = [tokenizer(texts[i : i + 32], padding=True, return_tensors="pt") for i in range(0, len(texts), 32)]
    models, rows = bert_models(*args.recovered), []
    files = onnx_files(models["dense, torch"], args.folder)
    for name, model in models.items():
        save_sparse(model, files.setdefault(name, args.folder / f"{name}.safetensors"))
    for name, model in bert_contenders(args).items():
        predicted = torch.cat([model(each.input_ids, each.attention_mask).argmax(1) for each in batches])
        size, correct = files[name].stat().st_size, (predicted == labels).double().mean()
        rows.append(
            [name, f"{correct:.2%}", f"{size / 1e6:.0f}", f"{size / files['dense, torch'].stat().st_size:.2f}×"]
        )
    print_table(["Model", "Accuracy", "File, MB", "Over dense"], rows)


def resnet_calls():
    import timm

    dense, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(8, 3, 224, 224)
    sparse = deepcopy(dense)
    prune(sparse, 0.9, scope="layer", layers=[each for each in sparse.modules() if isinstance(each, nn.Conv2d)][1:])
    to_sparse(sparse, report=False)
    formats = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
    return {
        f"{kind}, {name}": functools.partial(deepcopy(model).to(memory_format=form), x.to(memory_format=form))
        for kind, model in (("dense", dense), ("sparse", sparse))
        for name, form in formats.items()
    }


def resnet(args):
    calls, rows = resnet_calls(), []
    for threads in each_thread_count(args):
        seconds = list(medians(calls, rounds=15, calls=1).values())
        rows.append(
            [threads, *(f"{each * 1e3:.0f}" for each in seconds), f"{min(seconds[:2]) / min(seconds[2:]):.2f}×"]
        )
    print_table(["Threads", *(f"{name}, ms" for name in calls), "Faster over faster"], rows)


def storages(args):
    """Twelve layers take turns, so that their weights do not stay in the second-level cache, as in a model."""
    torch.set_num_threads(1)
    counts, rows, dense = (1, 4, 8, 24, 256), [], [nn.Linear(768, 3072) for _ in range(12)]
    for sparsity in (0.5, 0.7, 0.9):
        stacks = {"dense": dense, "columns": [SparseLinear(768, 3072, sparsity) for _ in dense]}
        stacks["bitmap"] = deepcopy(stacks["columns"])
        for layer in stacks["bitmap"]:
            layer.store_columns(layer.col_indices, as_bitmap=True)
        stacks["int8"] = to_sparse(nn.ModuleList(deepcopy(stacks["columns"])), int8=True)
        stacks["blocks"] = to_sparse(prune(nn.ModuleList(deepcopy(dense)), sparsity, scope="layer", block=4))
        stacks["blocks, int8"] = to_sparse(deepcopy(stacks["blocks"]), int8=True)
        speeds = {name: [] for name in list(stacks)[1:]}
        for x in (torch.randn(count, 768) for count in counts):
            calls = {name: lambda x=x, stack=stack: [each(x) for each in stack] for name, stack in stacks.items()}
            seconds = medians(calls, rounds=5, calls=1)
            for name, row in speeds.items():
                row.append(f"{seconds['dense'] / seconds[name]:.1f}×")
        rows += [[f"{sparsity:.0%}", name, *row] for name, row in speeds.items()]
    print_table(["Sparsity", "Storage", *(f"{count} row(s)" for count in counts)], rows)
    tiny, x = SparseLinear(16, 16), torch.randn(1, 16)
    calls = {"nn.Linear": functools.partial(tiny.to_dense(), x), "SparseLinear": functools.partial(tiny, x)}
    print_table(
        ["16→16, one row", "µs"], [[name, f"{each * 1e6:.1f}"] for name, each in medians(calls, 9, 200).items()]
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (generate, bert, accuracy, resnet, storages)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--recovered", nargs=2, default=(), help="the two state_dicts of the pruned DistilBERT")
    parser.add_argument("--folder", type=Path, help="where to keep the exported models between runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", torch.jit.TracerWarning)
    torch.manual_seed(0)
    print(hardware(), end="\n\n")
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        arguments.folder = arguments.folder or Path(temporary)
        for part in arguments.parts:
            parts[part](arguments)
