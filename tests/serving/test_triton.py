"""The repository's files. tests/peers runs a server on them."""

import msgspec
import onnxruntime
import pytest
from google.protobuf import text_format
from support import contents
from tritonclient.grpc import model_config_pb2

from visionbridge import Encoder, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.writing import seal
from visionbridge.runtime import build_engine
from visionbridge.serving.triton import write_repository


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "qwen3-vl", "instructblip"])
def test_each_config_describes_its_model(exported, name, tmp_path):
    whole, bare = write_repository(exported(name).bundle, tmp_path / "repo")
    assert config_of(whole).HasField("dynamic_batching") and Encoder.load(whole / "1/bundle", "cpu").hidden_size == 48
    assert ("deepstack" in [port.name for port in config_of(whole).output]) == (name == "qwen3-vl")
    config, session = config_of(bare), onnxruntime.InferenceSession(bare / "1/model.onnx/model.onnx")
    assert (config.max_batch_size > 0) == config.HasField("dynamic_batching") == (name == "idefics3")
    described = {
        port.name: [-1] * (config.max_batch_size > 0) + list(port.dims) for port in (*config.input, *config.output)
    }
    ports = *session.get_inputs(), *session.get_outputs()
    assert described == {port.name: [size if isinstance(size, int) else -1 for size in port.shape] for port in ports}


def test_only_an_engine_from_tensorrt_itself_is_offered(bundle, tmp_path):
    engine = msgspec.structs.replace(build_engine(bundle, max_batch=5), library="tensorrt")
    with pytest.raises(VisionBridgeError, match="cannot load those of TensorRT-RTX"):
        write_repository(bundle, tmp_path / "repo", tower="tensorrt")
    seal(bundle, msgspec.structs.replace(Bundle.open(bundle).manifest, engines=(engine,)))
    _, bare = write_repository(bundle, tmp_path / "repo", tower="tensorrt")
    assert (config_of(bare).backend, config_of(bare).max_batch_size) == ("tensorrt", 5)
    assert (bare / "1/model.plan").read_bytes() == (bundle / engine.file).read_bytes()


def test_nothing_of_the_users_is_replaced_and_their_text_stays_out_of_the_config(run, tiled, tmp_path):
    (tmp_path / "repo/theirs").mkdir(parents=True)
    command = "triton", tiled.bundle, "--out", "repo"
    assert run(*command).code == 0
    (tmp_path / "repo/visionbridge/notes.txt").write_text("mine")
    for options, message in [
        ([], "--force"),
        (["--name", "theirs", "--force"], "never replaced"),
        (["--name", '../x"'], "only letters"),
        (["--backend", 'cpu" }', "--force"], "Unknown backend"),
    ]:
        assert message in run(*command, *options).err
    assert run(*command, "--force", "--max-batch", 3).code == 0
    assert config_of(tmp_path / "repo/visionbridge").max_batch_size == 3
    assert (tmp_path / "repo/visionbridge/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in (tmp_path / "repo").iterdir()) == [
        "theirs",
        "visionbridge",
        "visionbridge_tower",
    ]


def test_force_keeps_the_users_files_and_edits(run, tiled, exported, tmp_path):
    command, whole, bare = (
        ("--out", "repo", "--force"),
        tmp_path / "repo/visionbridge",
        tmp_path / "repo/visionbridge_tower",
    )
    assert run("triton", exported("idefics3").bundle, *command, "--precision", "int8", "--backend", "cpu").code == 0
    theirs = [whole / "1/helper.py", whole / "1/bundle/notes.txt", whole / "2/model.py", bare / "1/model.onnx/labels"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (whole / "1/link").symlink_to("absent")
    for path, line in (
        (whole / "1/model.py", "import helper\n"),
        (bare / "config.pbtxt", "instance_group { count: 2 }\n"),
    ):
        path.write_text(path.read_text() + line)
    assert run("triton", tiled.bundle, *command).code == 0
    assert {path.read_text() for path in theirs} == {"mine"} and (whole / "1/link").is_symlink()
    assert "helper" in (whole / "1/model.py").read_text() and config_of(bare).instance_group[0].count == 2
    assert not list(tmp_path.rglob("int8*")) and Encoder.load(whole / "1/bundle", "cpu")

    before, done = contents(tmp_path), run("triton", tiled.bundle, *command, "--max-batch", 3)
    assert (done.code, contents(tmp_path)) == (2, before) and "You have edited" in done.err


def test_a_config_with_no_checksum_is_kept_beside_the_new_one(tiled, tmp_path):
    whole, _ = write_repository(tiled.bundle, tmp_path / "repo")
    mark, _, *rest = (whole / "config.pbtxt").read_text().splitlines(keepends=True)
    (whole / "config.pbtxt").write_text(old := "".join([mark, *rest, "instance_group { count: 2 }"]))
    write_repository(tiled.bundle, tmp_path / "repo", max_batch=3, force=True)
    assert (config_of(whole).max_batch_size, (whole / "config.pbtxt.previous-1").read_text()) == (3, old)
