import json
import os
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close

from pyro_swag.core import files
from pyro_swag.core.errors import StateError
from pyro_swag.core.files import Persistent, read_state, write_state
from tests.core.scenarios import seeded

STATE = {"count": 3, "parts": [torch.arange(6.0), {"flag": torch.tensor(True)}]}
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and file size limits")


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "good.safetensors"
    write_state(path, "Thing", STATE)
    return path


def read_bytes(good, content):
    path = good.with_name("other")
    path.write_bytes(content)
    return read_state(path, "Thing")


def test_any_tensor_comes_back(tmp_path):
    grid = torch.randn(3, 4)
    state = {"a": grid, "b": grid.T, "c": grid[1], "half": grid.bfloat16(), "none": grid[:0]}
    write_state(str(tmp_path / "file"), "Thing", state)
    assert_close(read_state(tmp_path / "file", "Thing"), state, atol=0, rtol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@seeded
@given(st.data())
def test_a_file_cut_anywhere_is_called_truncated(good, data):
    content = good.read_bytes()
    with pytest.raises(StateError, match="truncated"):
        read_bytes(good, content[: data.draw(st.integers(0, len(content) - 1))])


def test_no_changed_byte_gives_a_different_state(good):
    content = good.read_bytes()
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        try:
            state = read_bytes(good, damaged)
        except StateError:
            continue
        assert_close(state, STATE, atol=0, rtol=0)


json_values = st.recursive(
    st.none() | st.integers() | st.just("pyro_swag"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["__metadata__", "data_offsets", "format", "w"]), inner)
    ),
    max_leaves=6,
)


@seeded
@given(st.binary(max_size=60), json_values)
def test_arbitrary_bytes_and_indexes_are_refused(good, noise, index):
    encoded = json.dumps(index).encode()
    for content in (noise, len(encoded).to_bytes(8, "little") + encoded + noise):
        with pytest.raises(StateError):
            read_bytes(good, content)


def test_foreign_files(tmp_path):
    checkpoint = torch.nn.Linear(2, 2).state_dict()
    torch.save(checkpoint, tmp_path / "pickled")
    save_file(checkpoint, tmp_path / "tensors")
    (tmp_path / "text").write_text('{"key": {"a": 1}}')
    (tmp_path / "short").write_text("hello")
    for path in tmp_path.iterdir():
        with pytest.raises(StateError, match="not a SWAG file"):
            read_state(path, "Thing")


def test_a_newer_version_and_another_kind(good, tmp_path, monkeypatch):
    with pytest.raises(StateError, match="saved by Thing"):
        read_state(good, "Other")
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        write_state(tmp_path / "new", "Thing", STATE)
    with pytest.raises(StateError, match=r"newer.*version 99"):
        read_state(tmp_path / "new", "Thing")


def test_an_overstated_header_is_refused_without_allocating_it(good):
    entry = {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}
    index = json.dumps({"__metadata__": {"format": "pyro_swag"}, "w": entry}).encode()
    for claimed in (len(index), 2**50):
        with pytest.raises(StateError, match="truncated"):
            read_bytes(good, claimed.to_bytes(8, "little") + index)


@needs_posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
def test_a_save_that_stops_halfway_leaves_the_previous_file(tmp_path, killed):
    import resource

    path, large = tmp_path / "file", {"large": torch.ones(10_000)}
    write_state(path, "Thing", STATE)
    if not (child := os.fork()):
        try:
            # Past the limit, the system either kills the writer or fails its write.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            write_state(path, "Thing", large)
        except OSError as error:
            os._exit(3 if "untouched" in str(error) else 4)
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == (-signal.SIGXFSZ if killed else 3)
    assert_close(read_state(path, "Thing"), STATE)
    assert killed or list(tmp_path.iterdir()) == [path]


@needs_posix
def test_saving_keeps_permissions_and_links(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(mode=0o640)
    mode = path.stat().st_mode
    link.symlink_to(path)
    write_state(link, "Thing", STATE)
    assert link.is_symlink() and path.stat().st_mode == mode
    assert_close(read_state(path, "Thing"), STATE)


def test_paths_that_cannot_be_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="create the folder"):
        write_state(tmp_path / "absent" / "file", "Thing", STATE)
    with pytest.raises(OSError, match="is a folder"):
        write_state(tmp_path, "Thing", STATE)


class Thing(Persistent):
    _kind = "Thing"

    def __init__(self, values):
        super().__init__()
        self.values = values

    def _state(self):
        return {"parts": [self.values]}

    def _prepare_load(self, state):
        return lambda: setattr(self, "values", state["parts"][0])


@pytest.mark.parametrize("damage", [torch.neg, torch.Tensor.bfloat16, lambda t: t[:1]])
def test_a_damaged_state_dict_is_refused_as_a_damaged_file_is(damage):
    values = torch.randn(4, 3).T
    state = torch.nn.Sequential(Thing(values)).state_dict()
    parent = torch.nn.Sequential(Thing(None))
    with pytest.raises(StateError, match="damaged: its checksum"):
        parent.load_state_dict({**state, "0.parts/0": damage(state["0.parts/0"])})
    assert parent[0].values is None
    parent.load_state_dict(state)
    assert torch.equal(parent[0].values, values)
