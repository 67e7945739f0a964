"""A real Triton server, which in this build has only the Python backend."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from native import ROOT
from support import encoded, pictures, wait_until
from tritonclient import grpc
from tritonclient.utils import InferenceServerException

from visionbridge import Encoder
from visionbridge.serving.triton import write_repository

pytestmark = pytest.mark.peers
VERSION = "3.12"  # of the Python that scripts/test-peers gives Triton
ENVIRONMENT = ROOT / ".venv-triton"
SERVER = ENVIRONMENT / f"lib/python{VERSION}/site-packages/pytriton/tritonserver"
FILES = [encoded(image, "JPEG") for image in pictures(*[(40 + 9 * index, 200 - 7 * index) for index in range(12)])]
MODELS = "idefics3", "qwen3-vl", "instructblip"


@pytest.fixture(scope="module")
def client(exported, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name in MODELS:
        write_repository(exported(name).bundle, repository, name, "none")
    # The wheel has a stub for each version of Python, and leaves it to its user to choose.
    shutil.copy(SERVER / f"python_backend_stubs/{VERSION}/triton_python_backend_stub", SERVER / "backends/python")
    ask = ENVIRONMENT / "bin/python", "-c", "import sysconfig; print(sysconfig.get_config_var('LIBDIR'), end='')"
    environment = {
        "LD_LIBRARY_PATH": subprocess.check_output(ask, text=True),
        "PATH": f"{ENVIRONMENT}/bin:{os.defpath}",
    }
    command = [
        SERVER / "bin/tritonserver",
        "--model-repository",
        repository,
        "--backend-directory",
        SERVER / "backends",
    ]
    command += ["--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1"]

    def ready():
        assert server.poll() is None
        try:
            return client.is_server_ready()
        except InferenceServerException:
            return False

    with subprocess.Popen(command, env=os.environ | environment) as server:
        try:
            with grpc.InferenceServerClient("127.0.0.1:8001") as client:
                wait_until(ready)
                yield client
        finally:
            server.terminate()


def inputs(**columns):
    found = []
    for name, values in columns.items():
        array = np.array(values, np.int32 if name == "max_tokens" else object)[:, None]
        found.append(grpc.InferInput(name, array.shape, "INT32" if name == "max_tokens" else "BYTES"))
        found[-1].set_data_from_numpy(array)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_a_request_of_several_images_gives_the_encoders_rows(client, exported, name):
    more = {"prompt": ["Où?".encode()] * 3} if name == "instructblip" else {"max_tokens": [20] * 3}
    reply = client.infer(name, inputs(image=FILES[:12:4], **more))
    expected = Encoder.load(exported(name).bundle, "cpu").encode(FILES[:12:4], max_tokens=20, prompt="Où?")
    for index, image in enumerate(expected):
        (tokens,) = reply.as_numpy("tokens")[index]
        np.testing.assert_allclose(reply.as_numpy("embeddings")[index, :tokens], image.embeddings, atol=1e-5)
        assert tuple(reply.as_numpy("grid")[index]) == image.grid
        if image.deepstack is not None:
            np.testing.assert_allclose(reply.as_numpy("deepstack")[index, :, :tokens], image.deepstack, atol=1e-5)


def test_requests_are_batched_and_a_bad_one_fails_alone(client, exported):
    files, replies = [*FILES[:5], FILES[5][:-300], b"junk", *FILES[6:]] * 4, {}
    for index, file in enumerate(files):
        client.async_infer(
            "idefics3", inputs(image=[file]), lambda result, error, i=index: replies.update({i: error or result})
        )
    wait_until(lambda: len(replies) == len(files))
    encoder = Encoder.load(exported("idefics3").bundle, "cpu")
    for index, file in enumerate(files):
        if file in FILES:
            np.testing.assert_allclose(
                replies[index].as_numpy("embeddings")[0], encoder.encode(file)[0].embeddings, atol=1e-5
            )
        else:
            assert "Cannot read image 0" in str(replies[index])
    (statistics,) = client.get_inference_statistics("idefics3").model_stats
    assert max(batch.batch_size for batch in statistics.batch_stats) > 3
