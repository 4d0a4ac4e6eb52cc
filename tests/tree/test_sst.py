import hashlib
import http.server
import io
import threading
import zipfile
from pathlib import Path

import pytest
from fastai.callback.tracker import SaveModelCallback

from fastsparana.tree.files import sst
from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.metrics import root_accuracy
from tests.tree.support import quiet, random_trees

SPLITS = [random_trees(n, seed=n) for n in (12, 5, 7)]


def archive_bytes(names=("train", "dev", "test")):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, trees in zip(names, SPLITS, strict=False):
            archive.writestr(f"trees/{name}.txt", "\n".join(map(str, trees)))
    return stream.getvalue()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A loopback server in the place of Stanford's, and an empty cache in the place of fastai's."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(self.server.status)
            self.send_header("Content-Length", str(len(self.server.body)))
            self.end_headers()
            self.wfile.write(self.server.body[: self.server.cut])

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body, server.cut = 0, 200, archive_bytes(), None
        server.cache = tmp_path / "archive"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(sst, "SST_URL", f"http://127.0.0.1:{server.server_port}/trees.zip")
        monkeypatch.setattr(sst, "SST_SHA256", hashlib.sha256(server.body).hexdigest())
        monkeypatch.setattr(sst, "fastai_path", lambda name: tmp_path / name)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_archive_is_downloaded_once_and_again_if_damaged(server):
    assert [dl.items for dl in TreeDataLoaders.from_sst().loaders] == SPLITS == sst.read_sst()
    assert server.requests == 1
    [cached] = server.cache.iterdir()
    cached.write_bytes(server.body[:100])
    assert sst.read_sst() == SPLITS
    assert (server.requests, cached.read_bytes()) == (2, server.body)


@pytest.mark.parametrize("fault", [{"status": 404}, {"body": b"<html>Sign in</html>"}, {"cut": 100}], ids=str)
def test_a_failed_download_says_what_to_do_and_leaves_nothing(server, fault):
    vars(server).update(fault)
    with pytest.raises(OSError, match="Could not download") as raised:
        TreeDataLoaders.from_sst()
    assert f"Fetch {sst.SST_URL} and save it as {server.cache / 'trainDevTestTrees_PTB.zip'}" in str(raised.value)
    assert not list(server.cache.glob("*"))


def test_the_path_is_the_zip_or_any_folder_of_it():
    Path("trainDevTestTrees_PTB.zip").write_bytes(archive_bytes())
    zipfile.ZipFile("trainDevTestTrees_PTB.zip").extractall("unpacked")
    for path in ("trainDevTestTrees_PTB.zip", ".", "unpacked", Path("unpacked/trees")):
        assert sst.read_sst(path) == SPLITS


def test_a_wrong_path_is_named_in_one_line():
    Path("empty").mkdir()
    Path("notes.txt").write_text("no archive")
    Path("other.zip").write_bytes(archive_bytes(["train"]))
    for path in ("missing", "empty", "notes.txt", "other.zip"):
        with pytest.raises((FileNotFoundError, ValueError), match=rf"\A{path} .*\Z"):
            TreeDataLoaders.from_sst(path)


@pytest.fixture(scope="module")
def treebank(data_dir):
    return TreeDataLoaders.from_sst(data_dir / "trainDevTestTrees_PTB.zip")


def test_the_counts_of_the_treebank(treebank, data_dir):
    splits = [dl.items for dl in treebank.loaders]
    assert [len(trees) for trees in splits] == [8544, 1101, 2210]
    assert [sum(tree.n_nodes for tree in trees) for trees in splits] == [318582, 41447, 82600]
    assert [sum(len(tree.words) for tree in trees) for trees in splits] == [163563, 21274, 42405]
    assert [max(tree.height for tree in trees) for trees in splits] == [29, 27, 28]
    binary = TreeDataLoaders.from_sst(data_dir, binary=True)
    assert [dl.n for dl in binary.loaders] == [6920, 872, 1821]
    assert {label for tree in binary.test.items for label in tree.labels} == {None, *binary.vocab}


@pytest.mark.slow
def test_the_rvnn_passes_41_percent_on_the_test_set(treebank):
    learn = quiet(tree_learner(treebank, "rnn", metrics=root_accuracy))
    learn.fit(6, cbs=SaveModelCallback("root_accuracy"))
    assert learn.validate(dl=treebank.test)[1] > 0.41
