"""The int8 cache: corruption, repair and the converter's lifetime, with a stub converter."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from la3d import InputError
from la3d.models.edge.encoders import onnx_session
from la3d.utils import disk_cache

pytestmark = pytest.mark.skipif(not onnx_session.HAS_INT8, reason="needs ONNX Runtime")

TIMEOUT_S = 120
# Replaces the real converter, without importing torch. It records its arguments.
STUB_CONVERTER = """
import sys, tempfile
from pathlib import Path
from la3d.utils.disk_cache import commit_entry

root = Path(__file__).parent
with (root / "conversions.log").open("a") as log:
    print(*sys.argv[1:], file=log)
for part in sys.argv[1:]:
    paths = [Path(tempfile.gettempdir(), part + suffix) for suffix in (".onnx", ".weights")]
    for path in paths:
        path.write_bytes(path.name.encode() * 100_000)
    commit_entry(paths, root / "int8")
"""
# Sends its process id to the test, and blocks for as long as the connection is open.
BLOCKING_CONVERTER = """
import os, socket, sys, tempfile

tempfile.mkstemp()
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
connection.sendall(str(os.getpid()).encode())
connection.recv(1)
"""
PARENT_SCRIPT = """
import sys
from pathlib import Path
from la3d.utils.disk_cache import acquire_writer

with acquire_writer(Path.cwd()) as writer:
    writer.run_module("blocking_converter", sys.argv[1:])
"""


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


CORRUPTIONS = {
    "zero_filled": zero_second_half,
    "bit_flipped": flip_last_bit,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": os.unlink,
}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "int8"
    directory.mkdir()
    (tmp_path / "stub_converter.py").write_text(STUB_CONVERTER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnx_session, "CONVERTER_MODULE", "stub_converter")
    monkeypatch.setattr(onnx_session, "get_graph_path", lambda part: directory / f"{part}.onnx")
    monkeypatch.setattr(onnx_session.pretrained, "download_encoder", lambda source: None)
    return directory


@pytest.fixture
def valid_cache(cache_directory):
    onnx_session.ensure_converted("detr")
    (cache_directory.parent / "conversions.log").write_text("")
    return cache_directory


@pytest.fixture
def running_converter(tmp_path):
    """The parent process, the converter's process id, and a connection that closes at its exit."""
    (tmp_path / "blocking_converter.py").write_text(BLOCKING_CONVERTER)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_S)
        command = [sys.executable, "-c", PARENT_SCRIPT, str(server.getsockname()[1])]
        with subprocess.Popen(command, cwd=tmp_path) as parent:
            try:
                with server.accept()[0] as connection:
                    connection.settimeout(TIMEOUT_S)
                    yield parent, int(connection.recv(32)), connection
            finally:
                parent.kill()


def read_conversions(directory):
    return (directory.parent / "conversions.log").read_text().splitlines()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def is_locked(directory):
    with (directory / disk_cache.LOCK_NAME).open("ab") as lock_file, suppress(BlockingIOError):
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def test_concurrent_loads_of_a_cold_cache_convert_once(cache_directory):
    with ThreadPoolExecutor(len(onnx_session.PARTS)) as pool:
        list(pool.map(onnx_session.ensure_converted, onnx_session.PARTS))
    assert read_conversions(cache_directory) == [" ".join(onnx_session.PARTS)]


@pytest.mark.parametrize("suffix", [".onnx", ".weights", ".crc32"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_any_corruption_fails_verification(tmp_path, suffix, corruption):
    (tmp_path / "staging").mkdir()
    names = "dino.onnx", "dino.weights"
    for name in names:
        (tmp_path / "staging" / name).write_bytes(b"\1" * (2 * disk_cache.READ_SIZE + 1))
    disk_cache.commit_entry([tmp_path / "staging" / name for name in names], tmp_path)
    paths = [tmp_path / name for name in names]
    assert disk_cache.verify_entry(paths)
    CORRUPTIONS[corruption](tmp_path / f"dino{suffix}")
    assert not disk_cache.verify_entry(paths)


def test_only_corrupt_parts_are_converted_again(valid_cache):
    expected_files = read_files(valid_cache)
    zero_second_half(valid_cache / "dino_crops.weights")
    flip_last_bit(valid_cache / "dino.onnx")
    for part in onnx_session.PARTS:
        onnx_session.ensure_converted(part)
    assert read_conversions(valid_cache) == ["dino dino_crops"]
    assert read_files(valid_cache) == expected_files


def test_loading_all_graphs_verifies_each_part_once(valid_cache, monkeypatch):
    counts = Counter()
    monkeypatch.setattr(onnx_session, "_create_session", lambda part, thread_count: None)
    monkeypatch.setattr(
        onnx_session, "verify_entry", lambda paths: counts.update([paths[0].stem]) or True
    )
    for part in onnx_session.PARTS:
        onnx_session.OnnxSession(part)
    assert counts == Counter(onnx_session.PARTS)


def test_unwritable_cache_loads_if_valid_and_is_reported_if_corrupt(valid_cache):
    (valid_cache / disk_cache.LOCK_NAME).unlink()
    (valid_cache / disk_cache.LOCK_NAME).mkdir()  # unlike permissions, this also stops root
    zero_second_half(valid_cache / "dino.weights")
    onnx_session.ensure_converted("detr")
    with pytest.raises(InputError, match="dino is missing or corrupt") as error:
        onnx_session.OnnxSession("dino")
    assert str(valid_cache) in str(error.value)
    assert "\n" not in str(error.value)


def test_converter_failure_is_reported_in_one_line(cache_directory):
    (cache_directory.parent / "stub_converter.py").write_text("raise OSError(28, 'No space left')")
    with pytest.raises(InputError, match="No space left") as error:
        onnx_session.ensure_converted("detr")
    assert "\n" not in str(error.value)
    assert not is_locked(cache_directory)
    assert [path.name for path in cache_directory.iterdir()] == [disk_cache.LOCK_NAME]


def test_files_are_synced_before_the_rename_and_the_directory_after(tmp_path, monkeypatch):
    staged_path = tmp_path / "staging/dino.onnx"
    target_path = tmp_path / "dino.onnx"
    staged_path.parent.mkdir()
    staged_path.write_bytes(b"graph")
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd), target_path.exists())))
    disk_cache.commit_entry([staged_path], tmp_path)
    expected = [(target_path, False), (tmp_path / "dino.crc32", True), (tmp_path, True)]
    assert [(stat.st_ino, is_renamed) for stat, is_renamed in syncs] == [
        (path.stat().st_ino, is_renamed) for path, is_renamed in expected
    ]


def test_saved_graph_is_verified_and_runs(cache_directory, tmp_path, monkeypatch):
    import onnx

    from la3d.models.edge.encoders import onnx_conversion

    assert set(onnx_conversion.EXPORTERS) == set(onnx_session.PARTS)
    monkeypatch.setattr(onnx_conversion, "get_graph_path", onnx_session.get_graph_path)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]>'
        "add (float[1, 512] input_0) => (float[1, 512] output) { output = Add(input_0, bias) }"
    )
    bias = torch.arange(512.0)[None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(bias.numpy(), "bias"))
    onnx_conversion.save_graph(model, "dino", tmp_path)
    assert disk_cache.verify_entry(onnx_session.get_entry_paths("dino"))
    assert len({path.stat().st_mode for path in cache_directory.iterdir()}) == 1
    torch.testing.assert_close(onnx_session.OnnxSession("dino")(torch.ones(1, 512)), bias + 1)


def test_converter_exits_when_its_parent_is_killed(running_converter, tmp_path):
    parent, _, connection = running_converter
    parent.kill()
    assert connection.recv(1) == b""
    assert list((tmp_path / disk_cache.STAGING_NAME).iterdir())
    with disk_cache.acquire_writer(tmp_path):
        assert not list((tmp_path / disk_cache.STAGING_NAME).iterdir())


def test_lock_is_held_until_the_converter_exits(running_converter, tmp_path):
    parent, converter_pid, _ = running_converter
    os.kill(converter_pid, signal.SIGSTOP)  # as if a long native call delayed its exit
    try:
        parent.kill()
        parent.wait()
        assert is_locked(tmp_path)
    finally:
        os.kill(converter_pid, signal.SIGKILL)
