"""A bundle on the hub, from a stand-in for it on loopback, through the hub's own client."""

import hashlib
import os
import subprocess
import sys

from server import hosting
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

SCRIPT = """
import pickle, sys
from visionbridge import Encoder, VisionBridgeError
from visionbridge.cli.app import app

encoder = pickle.loads(pickle.dumps(Encoder.load("hf://owner/name/small", "cpu", "int8")))
print(encoder, len(encoder.encode_messages([{"role": "user", "content": "Hi"}])[0].input_ids))
app(["inspect", "hf://owner/name@v1/small"], standalone_mode=False)
for address in "hf://owner/other", "hf://owner", "hf://owner/name/../a":
    try:
        Encoder.load(address)
    except VisionBridgeError as error:
        print(error)
"""


def test_only_what_is_needed_is_downloaded_and_all_from_one_commit(exported, tmp_path):
    folder, commit, downloads = exported("llava-clip").bundle, "c0ffee" + "0" * 34, {}

    async def resolve(request):
        data = (folder / request.path_params["file"]).read_bytes()
        if request.method == "GET":
            downloads[request.path_params["file"]] = request.path_params["revision"]
        return Response(data, headers={"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()})

    with hosting(Starlette(routes=[Route("/owner/name/resolve/{revision}/small/{file}", resolve)])) as hub:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": str(hub.base_url), "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    downloads.pop("bundle.json")
    needed = "int8.runtime.onnx", "int8.weights", "probes.safetensors", "tokenizer.json", "chat_template.jinja"
    assert downloads == dict.fromkeys(needed, commit)
    assert printed.startswith(f"Encoder('hf://owner/name@{commit}/small', backend='cpu', precision='int8') 1")
    assert "Variant  fp8" in printed and "Cannot get bundle.json of the bundle hf://owner/other" in printed
    assert printed.count("A bundle on the hub is hf://owner/name[") == 2
