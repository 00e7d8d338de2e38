import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from data_tools import download_images
from tests.data.samples import brief, encoded, jsonl, picture
from vlm_grpo.data import load_rows
from vlm_grpo.errors import DataError


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        is_busy = self.path == "/busy" and self.server.asked.count("/busy") == 1
        self.send_response(503 if is_busy else {"/gone": 404, "/moved": 302}.get(self.path, 200))
        self.send_header("Location", "/a")
        self.end_headers()
        self.wfile.write({"/page": b"<html>", "/large": b"x" * 5000}.get(self.path, encoded((7, 3))))

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def rows_at(server, folder, *names):
    images = [f"http://127.0.0.1:{server.server_port}{name}" if name[0] == "/" else name for name in names]
    return jsonl(
        folder / "a.jsonl", [{"image": image, "problem": "Q", "answer": at} for at, image in enumerate(images)]
    )


def test_loading_fetches_nothing_and_the_tool_fetches_each_url_once(server, tmp_path):
    picture(tmp_path / "local.png")
    source = rows_at(server, tmp_path, "/b", "/b", "/moved", "/busy", "local.png")
    with pytest.raises(DataError, match="download_images.py"):
        load_rows(source)
    assert server.asked == []
    download_images.main(["--dataset_name", source, "--output", str(tmp_path / "out.parquet")])
    assert [row[2] for row in brief(tmp_path / "out.parquet")] == [[(7, 3)]] * 4 + [[(8, 6)]]
    assert sorted(server.asked) == ["/a", "/b", "/busy", "/busy", "/moved"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "local.png", "out.parquet"]


def test_failures_are_named_and_a_second_run_keeps_what_was_fetched(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(download_images, "MAX_ROW_BYTES", 1000)
    source = rows_at(server, tmp_path, "/a", "/gone", "/page", "/large")
    flags = ["--dataset_name", source, "--output", str(tmp_path / "out.parquet")]
    with pytest.raises(DataError, match=r"(?s)Row 1.*404.*Row 2.*no format.*Row 3.*over the limit"):
        download_images.main(flags)
    assert not (tmp_path / "out.parquet").exists()
    download_images.main([*flags, "--skip_bad_rows"])
    assert brief(tmp_path / "out.parquet") == [("Q", "0", [(7, 3)])]
    assert server.asked.count("/a") == 1 and "Dropped 3 of 4 rows" in capsys.readouterr().err
