"""Models by name, from a hub that this test serves on the loopback interface."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from front_door import shapewise_process
from language_models import letters_tokenizer, random_llama, save_folder

COMMIT, UNSERVED = "c" * 40, "d" * 40
pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := urlsplit(self.path).path)
        parts = path.removeprefix("/api/models").split("/")
        files, headers = self.server.repositories.get(parts[2]), {"X-Repo-Commit": COMMIT}
        if parts[2] == "gated" and "resolve" in parts:
            status, body, headers = 403, b"", {"X-Error-Code": "GatedRepo"}
        elif UNSERVED in parts:
            status, body, headers = 404, b"", {}
        elif files is None:
            status, body, headers = 401, b"", {"X-Error-Code": "RepoNotFound"}
        elif "resolve" in parts and parts[-1] not in files:
            status, body, headers = 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
        elif "resolve" in parts:
            status, body = 200, files[parts[-1]]
        elif "tree" in parts:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            status, body = 200, json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            latest = UNSERVED if parts[2] == "stale-mirror" and COMMIT not in parts else COMMIT
            status, body = 200, json.dumps({"id": parts[2], "sha": latest, "siblings": siblings}).encode()
        self.send_response(status)
        for name, value in (headers | {"ETag": digest(body), "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *details):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    folder = save_folder(tmp_path / "model", tensors := random_llama())
    letters_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("say {{ messages[0].content }}")
    (folder / "model.safetensors").rename(folder / (shard := "pytorch_model-00001-of-00001.safetensors"))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, shard)})
    )
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.repositories = (
            [],
            {
                "small": files,
                "gated": files,
                "stale-mirror": files,
                "only-gguf": {"m.gguf": b"GGUF"},
                "gguf-and-config": {"m.gguf": b"GGUF", "config.json": files["config.json"]},
            },
        )
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}

        def generate(name, **more):
            arguments = ("generate", f"us/{name}", "ab", "--max-tokens", 1, "--weights", "none")
            return shapewise_process(*arguments, env=variables | more)

        server.generate = generate
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_what_a_cache_lacks_is_fetched_and_then_no_network_is_needed(hub, tmp_path):
    cache = tmp_path / "hub/models--us--small"
    (snapshot := cache / "snapshots" / COMMIT).mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(COMMIT)
    for name, data in hub.repositories["small"].items():
        if name.endswith(".json"):
            (snapshot / name).write_bytes(data)
    assert "6 prompt tokens" in hub.generate("small").err  # with the template's four
    hub.asked.clear()
    done = hub.generate("small", HF_HUB_OFFLINE="1")
    assert "6 prompt tokens" in done.err and "warning" not in done.err and not hub.asked


def test_a_whole_download_is_not_asked_about_again_until_a_file_goes(hub, tmp_path):
    hub.generate("small")
    hub.asked.clear()
    assert "6 prompt tokens" in hub.generate("small").err and not hub.asked
    (tmp_path / "hub/models--us--small/snapshots" / COMMIT / "chat_template.jinja").unlink()
    assert "6 prompt tokens" in hub.generate("small").err


def test_a_mirror_that_names_a_newer_revision_than_it_serves(hub):
    done = hub.generate("stale-mirror")
    assert "6 prompt tokens" in done.err and "warning" not in done.err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "the model is gated"),
        ("unknown", "the hub has no such model"),
        ("only-gguf", "such as 'm.gguf'"),
        ("gguf-and-config", "such as 'm.gguf'"),
    ],
)
def test_a_refusal_names_its_cause(hub, name, message):
    done = hub.generate(name)
    assert done.status == 1 and message in done.err.splitlines()[-1]
