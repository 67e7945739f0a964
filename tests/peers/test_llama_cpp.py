"""Real SmolVLM through llama.cpp, from Python and from C++."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from chatting import asking, client_of
from huggingface_hub import hf_hub_download
from native import ROOT, assert_same_images, built, drive, request_for
from server import serving
from skimage import data
from support import encoded
from transformers import AutoModelForImageTextToText, AutoProcessor

from visionbridge import Encoder, Video, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.integrations.llama_cpp import complete
from visionbridge.integrations.transformers import chat, load_llm
from visionbridge.runtime import load_image
from visionbridge.runtime.prompting.messages import one_turn
from visionbridge.runtime.requests import Options
from visionbridge.serving.chat.settings import ChatSettings

pytestmark = pytest.mark.peers
SOURCE, LLAMA_CPP = "HuggingFaceTB/SmolVLM-256M-Instruct", ROOT / "build/peers/vendor/llama.cpp"
HOUSE, PAGE = ROOT / "examples/house.png", load_image(data.page()[..., None].repeat(3, 2))
COLOUR = "<|im_start|>User:<image>What colour is the house?<end_of_utterance>\nAssistant:"


def converted(source, folder, **options):
    export_model(source, folder / "b", precision=[], **options)
    converter = [
        sys.executable,
        LLAMA_CPP / "convert_hf_to_gguf.py",
        Path(hf_hub_download(source, "config.json")).parent,
    ]
    subprocess.run([*converter, "--outtype", "f32", "--outfile", folder / "llm.gguf"], check=True)
    return folder / "b", folder / "llm.gguf"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return converted(SOURCE, tmp_path_factory.mktemp("smol"), processor_overrides={"size.longest_edge": 1024})


@pytest.fixture(scope="module")
def answer():
    processor = AutoProcessor.from_pretrained(SOURCE, size={"longest_edge": 1024})
    model = AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=torch.float32)

    def greedy(text, images):
        inputs = processor(text=text, images=list(map(load_image, images)) or None, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return processor.decode(ids, skip_special_tokens=True)

    return greedy


def test_a_clip_gets_the_answer_that_transformers_gives(tmp_path):
    from llama_cpp import Llama

    bundle, llm = converted("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", tmp_path)
    encoder, llama = Encoder.load(bundle, "cpu"), Llama(str(llm), n_ctx=1024, verbose=False)
    frames = [photo[:280, :360] for photo in (data.astronaut(), data.chelsea())]
    question, features = "What does this video show?", encoder.encode([Video(frames, timestamps=[0, 1])])
    result = complete(llama, encoder, one_turn(question, features), features, temperature=0, max_tokens=16)
    expected = chat(load_llm(encoder), encoder, question, features, 16)
    assert result["choices"][0]["text"] == expected and len(expected.split()) > 3


def test_one_llama_answers_each_prompt_as_transformers_does(smol, answer):
    from llama_cpp import Llama

    encoder, llama = Encoder.load(smol[0], "cpu"), Llama(str(smol[1]), n_ctx=1024, n_batch=48, verbose=False)
    described = COLOUR.replace("What colour is the house?", "Describe this.")
    # The second has the first's ids, and must not get its cached keys.
    for text, images in [
        (described, [HOUSE]),
        (described, [PAGE.resize(load_image(HOUSE).size)]),
        (COLOUR.replace("<image>", "<image><image>"), [PAGE, HOUSE]),
        (COLOUR.replace("<image>", " "), []),
    ]:
        result = complete(llama, encoder, text, encoder.encode(images), temperature=0, max_tokens=32)
        assert result["choices"][0]["text"] == answer(text, images)
    with pytest.raises(VisionBridgeError, match="max_tokens="):
        complete(llama, encoder, COLOUR.replace("<image>", "<image>" * 4), encoder.encode([HOUSE] * 4))


@pytest.mark.parametrize("engine", ["llama.cpp", "transformers"])
def test_the_openai_client_gets_transformers_answers_over_three_turns(smol, answer, engine):
    processor, messages = AutoProcessor.from_pretrained(SOURCE), []
    house, settings = load_image(HOUSE), ChatSettings(str(smol[1]) if engine == "llama.cpp" else SOURCE)
    turns = [("What colour is the house?", [house]), ("What is this one?", [PAGE]), ("Which has more text?", [])]
    with serving(Encoder.load(smol[0], "cpu"), chat=settings) as server:
        create = partial(client_of(server).chat.completions.create, model=SOURCE, temperature=0, max_tokens=32)
        for count, (question, images) in enumerate(turns, 1):
            messages.append(asking(question, *images))
            expected = answer(
                processor.apply_chat_template(messages, add_generation_prompt=True), [house, PAGE][:count]
            )
            streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(messages=messages, stream=True))
            assert streamed == create(messages=messages).choices[0].message.content == expected
            messages.append({"role": "assistant", "content": expected})
        # The same ids with another image must not get the last one's keys and values.
        for image in house, PAGE.resize(house.size):
            found = create(messages=[asking("Describe this.", image)]).choices[0].message.content
            assert found == answer(COLOUR.replace("What colour is the house?", "Describe this."), [image])


def test_chat_with_a_gguf_file_needs_no_torch(smol, answer):
    script = "import sys; sys.modules['torch'] = None; from visionbridge.cli.app import main; main()"
    arguments = "chat", smol[0], HOUSE, "--prompt", "What colour is the house?", "--llm", smol[1]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert printed == answer(COLOUR, [HOUSE]) + "\n"


def test_the_python_example(smol, answer):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/with_llama_cpp.py", *smol, HOUSE], text=True)
    assert printed == answer(COLOUR, [HOUSE]) + "\n" and "red" in printed.lower()


def test_the_cpp_example(smol, answer, tmp_path):
    import llama_cpp

    headers = f"{LLAMA_CPP / 'include'};{LLAMA_CPP / 'ggml/include'}"
    options = [f"-DCMAKE_PREFIX_PATH={tmp_path};{Path(llama_cpp.__file__).parent}", f"-DLLAMA_INCLUDE_DIR={headers}"]
    for command in [
        ["--install", built("release"), "--prefix", tmp_path],
        ["-S", ROOT / "cpp/examples", "-B", tmp_path / "example", *options],
        ["--build", tmp_path / "example"],
    ]:
        subprocess.run(["cmake", *command], check=True)
    printed = subprocess.check_output([tmp_path / "example/visionbridge-llama", *smol, HOUSE, COLOUR], text=True)
    assert printed == answer(COLOUR, [HOUSE]) + "\n"


def test_the_cpp_runtime_equals_pythons_on_real_weights(smol, tmp_path):
    encoder, files = Encoder.load(smol[0], "cpu"), [encoded(load_image(data.astronaut()), "JPEG"), encoded(PAGE)]
    features = encoder.encode(files)
    prompt = encoder.prompt(COLOUR.replace("<image>", "<image><image>"), features)
    request = request_for(tmp_path, files, prompt="<image><image>", ids=prompt.input_ids[0].tolist())
    (found,) = drive("release", tmp_path, {"bundle": smol[0], "encode": [request]})[0]["encode"]
    assert_same_images(encoder, files, Options(), features, request, found)
    assert found["stitched"]["positions"] == prompt.position_ids.ravel().tolist()
