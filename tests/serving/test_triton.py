"""The repository's files. tests/peers runs a server on them."""

import msgspec
import onnxruntime
import pytest
from google.protobuf import text_format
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
