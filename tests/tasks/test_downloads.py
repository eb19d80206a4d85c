"""Downloads, from a local server with files laid out as the real ones are."""

import hashlib
import io
import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import InputError, JobError
from tasks.data import downloads
from tasks.data.downloads import Download
from tasks.lm import corpus as lm_corpus
from tasks.loading.hub import find_model
from tasks.mt import corpus as mt_corpus
from tasks.mt import pairs
from tasks.vignettes import nouns
from tasks.vignettes.build import Build


class Files(SimpleHTTPRequestHandler):
    """A file `NAME.trouble` lists what the next requests for NAME meet: a status, or `drop`. `NAME.asked` logs them."""

    def send_head(self):
        path = Path(self.translate_path(self.path))
        if not (script := Path(f"{path}.trouble")).exists():
            return super().send_head()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        with Path(f"{path}.asked").open("a") as log:
            print(start, file=log)
        trouble, *later = script.read_text().split() or [""]
        script.write_text(" ".join(later))
        if trouble.isdigit():
            return self.send_error(int(trouble))
        data = path.read_bytes()[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return io.BytesIO(data[: len(data) // 2] if trouble else data)

    def end_headers(self):
        self.send_header("X-Repo-Commit", lm_corpus.WIKITEXT_REVISION)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        super().end_headers()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and the address at which it is served."""
    (folder := tmp_path / "served").mkdir()
    monkeypatch.setattr(downloads, "PAUSES_SECONDS", (0.01,) * 3)
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def archive(path, extra=()):
    members = {
        f"datasets/pt_to_en/{side}.{split}": f"{side} {split}\n"
        for side in ("pt", "en")
        for split in ("train", "dev", "test")
    }
    with tarfile.open(path, "w:gz") as tar:
        for name, text in [*members.items(), ("datasets/pt_to_en/._pt.train", "junk"), *extra]:
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_ted_comes_from_its_mirror_and_then_from_the_cache(served, monkeypatch):
    folder, address = served
    download = replace(
        pairs.TED_ARCHIVE,
        sha256=archive(folder / "mirror.tar.gz"),
        urls=[f"{address}/dead", f"{address}/mirror.tar.gz"],
    )
    monkeypatch.setattr(mt_corpus, "TED_ARCHIVE", download)
    task = mt_corpus.Corpus(source="ted", pair="pt-en")
    task.fetch()
    (folder / "mirror.tar.gz").write_text("something else")
    assert dict(task.read())["valid"] == (1, "pt dev", "en dev")
    with pytest.raises(JobError, match=r"HTTP 404.*not the expected content.*give it as `path`"):
        replace(download, name="other").fetch()


def test_an_archive_writes_nowhere_else_and_has_a_limit(tmp_path, monkeypatch):
    archive(tmp_path / "ted.tar.gz", [(str(tmp_path / "pt_to_en/pt.test"), "absolute\n"), ("../../escaped", "x")])
    task = mt_corpus.Corpus.model_validate({"source": "ted", "pair": "pt-en", "path": tmp_path / "ted.tar.gz"})
    assert dict(task.read())["train"] == (1, "pt train", "en train")
    assert [path.name for path in tmp_path.iterdir()] == ["ted.tar.gz"]
    with pytest.raises(InputError, match="has no ru_to_en"):
        task.model_copy(update={"pair": "ru-en"}).check()
    monkeypatch.setattr(pairs, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over"):
        task.check()


def test_wikitext_103_comes_from_the_hub_in_two_parts(served, tmp_path, monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # The hub here is the test's own.
    folder, address = served
    (files := folder / f"datasets/Salesforce/wikitext/resolve/{lm_corpus.WIKITEXT_REVISION}/wikitext-103-v1").mkdir(
        parents=True
    )
    for part in (0, 1):
        pq.write_table(pa.table({"text": ["", f" part {part} \n"]}), files / f"train-0000{part}-of-00002.parquet")
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        partial(huggingface_hub.hf_hub_download, endpoint=address, cache_dir=tmp_path),
    )
    task = lm_corpus.Corpus(source="wikitext-103")
    assert list(task.lines("train")) == ["", " part 0", "", " part 1"]
    with pytest.raises(JobError, match="give its folder as `path`"):
        task.fetch()


def test_the_papers_noun_lists_match_their_pins(shared, served, monkeypatch):
    folder, address = served
    for pool, download in nouns.PAPER_LISTS.items():
        (folder / download.name).symlink_to(shared / "data/nouns" / download.name)
        monkeypatch.setitem(nouns.PAPER_LISTS, pool, replace(download, urls=[f"{address}/{download.name}"]))
    assert len(Build.model_validate({"nouns": list(nouns.PAPER_LISTS)}).vignettes()) == 2 * 690


def test_a_download_retries_resumes_and_happens_once(served):
    folder, address = served
    (folder / "f").write_bytes(data := os.urandom(1 << 19))
    (folder / "f.trouble").write_text("503 drop 429")
    download = Download("f", hashlib.sha256(data).hexdigest(), [f"{address}/f"], "give up")
    with ThreadPoolExecutor(4) as jobs:
        assert {path.read_bytes() for path in jobs.map(lambda _: download.fetch(), range(4))} == {data}
    assert (folder / "f.asked").read_text().split() == ["0", "0", str(1 << 18), str(1 << 18)]
    (folder / "f.trouble").write_text("drop " * 9)
    with pytest.raises(JobError, match=r"^cannot download \S+ \(the connection failed, \w+\); give up.$"):
        replace(download, name="other").fetch()


@pytest.mark.parametrize(
    ("status", "message"), [(429, "busy, HTTP 429"), (503, "busy, HTTP 503"), (404, "unknown model")]
)
def test_a_busy_hub_is_not_an_unknown_model(served, tmp_path, monkeypatch, status, message):
    import huggingface_hub

    folder, address = served
    (files := folder / "some/model/resolve/main").mkdir(parents=True)
    (files / "config.json.trouble").write_text(f"{status} " * 20)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: None)
    here = partial(huggingface_hub.hf_hub_download, endpoint=address, cache_dir=tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", here)
    with pytest.raises((JobError, InputError), match=message):
        find_model("some/model", None)
