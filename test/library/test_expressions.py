"""Referring expressions, with a mock server and with a local VLM."""

import json
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import torch

from la3d.data.curation import referring_expressions, stages
from la3d.data.curation.vlm_clients import LocalVlmClient
from la3d.examples.demo_scene import load_demo_scene
from la3d.io.images import decode_image
from la3d.models.loading import resolve_model_directory
from la3d.models.vlm.checkpoint import load_hf_model
from support.builders import MOTORCYCLE_BOX, SMOLVLM, read_json_lines, run_cli
from support.label_files import write_blank_image

PHRASES = ["The {side} bin.", "a bin", "maybe the {side} bin"]


class MockVlmHandler(BaseHTTPRequestHandler):
    """Responds by fixed rules, from the horizontal position of the red box."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        image_part, text_part = request["messages"][0]["content"]
        image = decode_image(b64decode(image_part["image_url"]["url"].split(",")[1]), "the request")
        side = "left" if (image[..., 0] > 150).nonzero()[1].mean() < 320 else "right"
        prompt = text_part["text"]
        if request["temperature"]:
            response = PHRASES[request["seed"]].format(side=side)
        elif "numbered" in prompt:
            response = "2" if "right" in prompt and self.server.selects_correctly else "Number 1."
        else:
            response = "Yes." if side in prompt or "a bin" in prompt else "No, it is not."
        self.send_response(200 if self.path == "/v1/chat/completions" else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": response}}]}).encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockVlmHandler) as server:
        server.headers = []
        server.selects_correctly = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def entries_path(tmp_path):
    write_blank_image(tmp_path / "a.png", 640, 480)
    rows = [f"a.png,500,500,320,240,bin,{x},0,{z},1,1,1,0" for x, z in ((1, 4), (-1, 5))]
    header = "image,fx,fy,cx,cy,category,x,y,z,width,height,length,yaw"
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    stages.curate_labels(tmp_path / "a.csv", tmp_path / "entries.jsonl")
    return tmp_path / "entries.jsonl"


def run_describe(entries_path, url):
    """Run `la3d data describe`, and return its exit status and output path."""
    output_path = entries_path.parent / "output" / "described.jsonl"
    options = ("--out", output_path, "--vlm", "any", "--server", url)
    return run_cli("data", "describe", entries_path, *options), output_path


def test_only_verified_phrases_become_conversations(entries_path, server, monkeypatch, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "secret")
    _, output_path = run_describe(entries_path, f"{server.url}/v1")
    assert read_json_lines(output_path)[0]["expressions"] == [["The right bin"], ["The left bin"]]
    stdout = capsys.readouterr().out
    assert "2  expressions dropped: failed the A/B" in stdout and "dropped: hedged" in stdout
    assert not any("secret" in str(headers) for headers in server.headers)

    path = output_path.with_name("conversations.jsonl")
    stages.package_conversations(output_path, path, None, prompts=["text"], negatives=0)
    conversations = read_json_lines(path)
    turns = [conversation["turns"][0] for conversation in conversations]
    box_counts = {turn["text"]: len(turn["centers"]) for turn in turns}
    assert box_counts == {"bin": 2, "The right bin": 1, "The left bin": 1}
    assert (path.parent / conversations[0]["image"]).exists()


def test_phrase_that_fails_selection_test_is_dropped(entries_path, server):
    server.selects_correctly = False
    _, output_path = run_describe(entries_path, f"{server.url}/v1")
    assert read_json_lines(output_path)[0]["expressions"] == [[], ["The left bin"]]


def test_server_error_aborts_without_output(entries_path, server, capsys):
    status, output_path = run_describe(entries_path, f"{server.url}/invalid")
    assert status == 1 and not output_path.exists()
    assert "returned no chat completion" in capsys.readouterr().err


def test_local_vlm_response_depends_on_image():
    directory = resolve_model_directory(SMOLVLM)
    query_vlm = LocalVlmClient(*load_hf_model(directory, torch.float32, do_image_splitting=False))
    image = referring_expressions.draw_boxes(load_demo_scene().image, np.array([MOTORCYCLE_BOX]))
    assert "motor" in query_vlm(image, "What vehicle is this? Answer in one word.", None).lower()
