"""Files, checkpoints, Hugging Face folders and ONNX."""

import sys
from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import SGD, Adam, OptimWrapper, ranger
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from fastsparana.all import (
    DataParallelEnsembleModule,
    load_sparse,
    model_sparsity,
    prune,
    save_onnx,
    save_sparse,
    to_sparse,
)
from fastsparana.core.torch_internals import operator_mode, tree_leaves
from fastsparana.sparse.layers import SparseLinear
from tests.sparse.test_kinds import KINDS, thinned

FILE = "model.safetensors"


def mlp(width=24):
    return nn.Sequential(nn.Linear(10, width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.Linear(width, 2))


def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def distilbert():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, hidden_dim=32, n_layers=1, n_heads=2)
    return transformers.DistilBertForSequenceClassification(config).eval()


def assert_same(model, other):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sparsity", [0.5, 0.97])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_kind_of_layer_loads_as_it_was_saved(kind, sparsity, device):
    dense, x = KINDS[kind]()
    sparse = to_sparse(prune(dense, sparsity), 0)
    save_sparse(sparse, FILE)
    loaded = load_sparse(KINDS[kind]()[0].to(device), FILE)
    assert_same(loaded, sparse)
    assert torch.equal(loaded(x), sparse(x))


@pytest.mark.parametrize(
    ("sparsity", "dtype", "most"),
    [(0.5, None, 0.54), (0.9, None, 0.14), (0.995, None, 0.012), (0.5, torch.float16, 0.29)],
)
def test_files_are_small_and_load_with_no_dense_weight(sparsity, dtype, most, tmp_path):
    layer, sizes = prune(nn.Linear(512, 512), sparsity), []
    save_sparse(layer, tmp_path / FILE, dtype)
    assert (tmp_path / FILE).stat().st_size < most * layer.weight.nbytes

    def watch(operator, args, kwargs):
        result = operator(*args, **kwargs)
        sizes.extend(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each) and not each.is_meta)
        return result

    with operator_mode(watch):
        loaded = load_sparse(nn.Linear(512, 512, device="meta"), tmp_path / FILE)
    assert max(sizes) <= layer.weight.nbytes / 2 and loaded.values.dtype == torch.float32
    assert torch.equal(loaded.weight, layer.weight.to(dtype).float()) and torch.equal(loaded.bias, layer.bias)


@pytest.mark.parametrize("build", [gpt2, distilbert])
@pytest.mark.parametrize("int8", [False, True])
def test_a_transformer_loads_onto_the_meta_device_with_its_ties_and_buffers(build, int8):
    model, ids = to_sparse(thinned(build(), 0.7), 0, report=False, int8=int8), torch.randint(50, (2, 6))
    save_sparse(model, FILE)
    with torch.device("meta"):
        fresh = build()
    load_sparse(fresh, FILE)
    assert torch.equal(fresh(ids).logits, model(ids).logits)
    assert len(list(fresh.parameters())) == len(list(model.parameters()))


def test_weights_with_no_sparse_form_keep_their_masks():
    def build():
        layers = [
            nn.LSTM(6, 8),
            nn.ConvTranspose1d(4, 6, 3, groups=2),
            nn.utils.parametrizations.weight_norm(nn.Linear(6, 8)),
        ]
        return nn.ModuleList([*layers, layers[1]])

    model = prune(build(), 0.6, scope="layer")
    model[1].weight.data[model[1].weight_kept] = 0
    save_sparse(model, FILE)
    loaded = load_sparse(build().to("meta"), FILE)
    assert_same(loaded, model)
    assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()))
    assert_close(*(each[0](torch.ones(3, 6))[0] for each in (loaded, model)))


@pytest.mark.parametrize("convert", [False, True])
def test_an_ensemble_whose_members_differ_in_sparsity(convert):
    model, x = prune(DataParallelEnsembleModule(3, mlp).eval(), 0.7, scope="global"), torch.randn(4, 10)
    save_sparse(to_sparse(model, 0) if convert else model, FILE)
    loaded = load_sparse(DataParallelEnsembleModule(3, mlp).eval(), FILE)
    assert_same(loaded, model)
    assert model_sparsity(loaded) == model_sparsity(model) and torch.equal(loaded(x), model(x))


def test_every_damage_and_truncation_is_refused(tmp_path):
    path, model = tmp_path / FILE, mlp(4)
    save_sparse(saved := to_sparse(prune(mlp(4), 0.5, scope="layer"), 0), path)
    content, before = path.read_bytes(), deepcopy(model)
    start = 8 + int.from_bytes(content[:8], "little")
    for at in range(0, len(content), 7):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"is (truncated|damaged): .*'\d\.\w+" if at >= start else FILE):
                load_sparse(model, path)
    assert_same(model, before)
    path.write_bytes(content)
    assert_same(load_sparse(model, path), saved)


def tied():
    model = mlp()
    model[2].bias = model[0].bias
    return model


def normed():
    model = mlp()
    model[2].forward = model[2].forward
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mlp(25), r"'0.weight' has shape \(24, 10\) there, and \(25, 10\) here"),
        (lambda: mlp()[:3], "this one has no '3"),
        (lambda: mlp().append(nn.Linear(2, 2)), "it has no '4.weight'"),
        (tied, "'2.bias' is tied to '0.bias'"),
        (normed, "'2' was saved sparse.*forward is replaced"),
    ],
)
def test_a_file_for_another_model_is_refused(build, message):
    save_sparse(to_sparse(prune(mlp(), 0.8, scope="layer"), 0), FILE)
    model = build()
    before = deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_sparse(model, FILE)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_cannot_be_written_or_read_is_named():
    layer = nn.Linear(4, 4)
    save_file(layer.state_dict(), FILE)
    nn.init.constant_(layer.weight, 1e6)
    with pytest.raises(ValueError, match="'weight' has weights that are too large"):
        save_sparse(layer, FILE, torch.float16)
    with pytest.raises(ValueError, match="save_sparse did not write it"):
        load_sparse(layer, FILE)
    save_file({}, FILE, {"fastsparana_format": "2"})
    with pytest.raises(ValueError, match="in format 2"):
        load_sparse(layer, FILE)


def learner(model, **options):
    batches = [(torch.randn(8, 10), torch.randn(8, 2)) for _ in range(3)]
    return Learner(DataLoaders(batches, batches, device="cpu"), model, nn.MSELoss(), **options)


@pytest.mark.parametrize(
    "opt_func", [Adam, partial(SGD, mom=0.9), ranger, partial(OptimWrapper, opt=torch.optim.AdamW)]
)
@pytest.mark.parametrize("with_opt", [False, True])
def test_a_new_learner_takes_the_masks_and_the_storage_of_a_checkpoint(opt_func, with_opt):
    first, second = (learner(mlp(), opt_func=opt_func) for _ in range(2))
    first.fit(1)
    to_sparse(prune(first, [0.5, 0.9, 0.5]), 0, layers=["0", "2"]).save("small", with_opt=with_opt)
    second.load("small", with_opt=with_opt)
    assert_same(second.model, first.model)
    second.dls, first.opt = first.dls, first.opt if with_opt else None
    for learn in (first, second):
        learn.fit(2)
    assert_same(second.model, first.model)
    assert (second.model[3].weight == 0).sum() == 24


def test_a_dense_checkpoint_loads_into_a_sparse_learner_and_holds_no_zeros():
    first, second = learner(thinned(mlp(), 0.5)), to_sparse(prune(learner(mlp()), 0.8, scope="layer"), 0)
    first.save("dense", with_opt=False)
    assert_same(second.load("dense", with_opt=False).model, first.model)
    second.fit(1)
    assert model_sparsity(second) == 0


def test_a_sparse_checkpoint_that_does_not_fit_changes_nothing():
    to_sparse(prune(learner(mlp()), 0.8, scope="layer"), 0).save("small", with_opt=False)
    learn = learner(mlp()[:3].append(nn.Linear(24, 3)))
    before = deepcopy(learn.model)
    with pytest.raises(RuntimeError, match="sparse layer '3'"):
        learn.load("small", with_opt=False)
    assert_same(learn.model, before)


@pytest.mark.parametrize("build", [gpt2, distilbert])
@pytest.mark.parametrize("given", [False, True])
def test_from_pretrained_restores_the_model(build, given, tmp_path):
    model, ids = thinned(build(), 0.7), torch.randint(50, (2, 6))
    to_sparse(model.base_model.get_submodule("h" if build is gpt2 else ""), 0, int8=given)
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if given else None)
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    assert "state_dict" not in vars(model) and any(isinstance(each, SparseLinear) for each in model.modules())


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.signal, self.image = nn.Embedding(20, 16), nn.Conv1d(16, 16, 3, padding=1), nn.Conv2d(1, 4, 3)
        self.attention, self.wide, self.head = (
            nn.MultiheadAttention(16, 2, batch_first=True),
            nn.Linear(16, 16),
            nn.Linear(14, 30),
        )

    def forward(self, ids):
        x = self.signal(self.table(ids).transpose(1, 2)).transpose(1, 2)
        return self.head(self.image(self.wide(self.attention(x, x, x)[0])[:, None]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_runs_an_export_at_another_batch_size(dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, ids = thinned(EveryKind().eval(), 0.5), torch.randint(20, (5, 6))
    thinned(model.head, 0.85)
    to_sparse(to_sparse(model, 0), 0, layers="wide", int8=True)
    options = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"ids": {0: "batch"}}}
    torch.onnx.export(model, (ids[:2],), "model.onnx", input_names=["ids"], dynamo=dynamo, verbose=False, **options)
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"ids": ids.numpy()})
    assert_close(torch.from_numpy(output), model(ids))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_save_onnx_takes_a_tokenizers_batch_and_frees_its_axes():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = to_sparse(prune(distilbert(), 0.6), min_sparsity=0.3).train()

    def batch(*shape):
        return {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.long).tril(3)}

    save_onnx(model, "model.onnx", batch(2, 6))
    assert model.training
    for tokens in (batch(1, 9), batch(5, 7)):
        (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {k: v.numpy() for k, v in tokens.items()})
        assert_close(torch.from_numpy(output), model.eval()(**tokens).logits)


def test_without_the_onnx_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"pip install 'fastsparana\[onnx\]'"):
        save_onnx(mlp(), "model.onnx", torch.ones(2, 10))
