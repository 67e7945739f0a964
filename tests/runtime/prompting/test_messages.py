"""Chat messages, against transformers' `apply_chat_template`."""

import base64
import subprocess
import sys

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage
from support import encoded, pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.runtime.prompting.templates import ChatTemplate

IMAGES = pictures((120, 90), (50, 70), (64, 64))
TOOLS = [
    {"type": "function", "function": {"name": "zoom", "description": "Größer <b>", "parameters": {"z": 1, "a": 2}}}
]
# It uses what real templates do: namespaces, loop controls, filters, whitespace control, and a reply's own markup.
FULL = """{{ bos_token }}
{%- set seen = namespace(images=0) %}
{% if tools %}
    Tools: {{ tools | tojson }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'nobody' %}{% continue %}{% endif %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('The system speaks first.') }}{% endif %}
    {{- message.role | upper }}:
    {% if message.content is string %}
        {% generation %}{{ message.content.split('</s>')[-1] | trim }}{% endgeneration %}
    {% else %}
        {% for part in message.content %}
            {% if part.type == 'image' %}{% set seen.images = seen.images + 1 %}
                {{- seen.images if numbered }}IMAGE
            {% else %}{{ part.text }}{% endif %}
        {% endfor %}
    {% endif %}
    {% for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}
{% endfor %}
{% if add_generation_prompt %}ASSISTANT:{% endif %}"""


def text(words):
    return {"type": "text", "text": words}


def image(picture):
    return {"type": "image", "image": picture}


def image_url(picture, **more):
    url = "data:image/jpeg;base64," + base64.b64encode(encoded(picture)).decode()
    return {"type": "image_url", "image_url": {"url": url, **more}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def conversation(show, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": arguments}}
    return [
        {"role": "system", "content": " Be brief. "},
        user(show(IMAGES[0]), text("And"), show(IMAGES[1]), text("differ how?")),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Zoomed."},
        {"role": "assistant", "content": [text("In size.")]},
        user(text("And this?\n\n"), show(IMAGES[2])),
    ]


def with_template(exported, source):
    encoder = Encoder.load(exported.bundle, "cpu")
    added = list(exported.processor.tokenizer.get_added_vocab())
    encoder.template = ChatTemplate(source.replace("IMAGE", encoder.text.image_marker), encoder.text, added, True)
    return encoder


def test_the_ids_equal_the_processors(family):
    encoder, options = Encoder.load(family.bundle, "cpu"), {"add_generation_prompt": True, "tokenize": True}
    if encoder.chat_template is None:
        prompt, features = encoder.encode_messages([user(image(IMAGES[0]), text("Why?"))])
        assert "Why?" in encoder.decode(prompt.input_ids[0].clip(0)) and len(features) == 1
        with pytest.raises(VisionBridgeError, match="no chat template"):
            encoder.encode_messages([user(text("Why?"))] * 2)
        return
    own = [user(image(IMAGES[0]), text("Why?")), {"role": "assistant", "content": [text("So.")]}, user(text("No."))]
    assert (
        encoder.encode_messages(own)[0].input_ids.tolist()
        == np.asarray(family.processor.apply_chat_template(own, **options)).tolist()
    )

    source = FULL.replace("IMAGE", encoder.text.image_marker)
    messages, encoder = conversation(image, {"by": "2×"}), with_template(family, FULL)  # noqa: RUF001
    expected = family.processor.apply_chat_template(messages, source, tools=TOOLS, numbered=True, **options)
    for form in messages, conversation(image_url, '{"by": "2×"}'):  # noqa: RUF001
        prompt, features = encoder.encode_messages(form, tools=TOOLS, variables={"numbered": True})
        assert prompt.input_ids.tolist() == np.asarray(expected).tolist() and len(features) == 3


PARTS_ONLY = "{% for m in messages %}{% for p in m.content %}{{ p.text or 'IMAGE' * (p.type == 'image') }}{% endfor %}|{% endfor %}"  # noqa: E501
STRING_FOR_SYSTEM = "{{ messages[0].content }}|{% for p in messages[1].content %}{{ p.text or 'IMAGE' }}{% endfor %}|"


@pytest.mark.parametrize("source", [PARTS_ONLY, STRING_FOR_SYSTEM])
@pytest.mark.parametrize("content", ["Hi", [text("Hi")]])
def test_a_content_is_given_in_the_form_that_the_template_reads(tiled, source, content):
    messages = [{"role": "system", "content": content}, user({"type": "image"}, text("Why?"))]
    assert with_template(tiled, source).render_messages(messages) == "Hi|<image>Why?|"


def test_the_openai_packages_own_messages(tiled):
    reply = ChatCompletionMessage(role="assistant", content="So.")
    found = with_template(tiled, FULL).render_messages([{"role": "developer", "content": "Be."}, reply])
    assert found.split() == ["<s>SYSTEM:", "Be.ASSISTANT:", "So.ASSISTANT:"]


@pytest.mark.parametrize(
    ("source", "tools", "cause"),
    [
        (FULL.replace("'nobody'", "'system'"), None, r"leave out messages\[0\], whose role is system"),
        (FULL.replace("in message.content %}", "in message.content[:3] %}"), None, r"out messages\[1\].content\[3\]"),
        (FULL.replace("IMAGE", "{{ 'IMAGE' if seen.images < 3 }}"), None, "3 images, and the chat template writes 2"),
        (FULL.replace("if tools", "if false"), TOOLS, "leave out the tools"),
        (FULL.replace("in message.tool_calls", "in []"), None, r"the tool calls of messages\[2\]"),
        (FULL.replace("in messages", "in messages[:1] + messages[:0:-1]"), None, "reorders messages that have images"),
        (FULL.replace("not loop.first", "loop.first"), None, "refuses these messages: The system speaks first"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", None, "only as a string"),
        ("{{ messages.__class__.__mro__ }}", None, "unsafe"),
        ("{{ messages.append(1) }}", None, "unsafe"),
        ("{% set n = namespace(__html__=1) %}", None, "may not set"),
        ("{% if %}", None, "template fails"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "{" not in value else "",
)
def test_what_a_template_would_lose_or_may_not_do_is_an_error(tiled, source, tools, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        with_template(tiled, source).encode_messages(conversation(image, {}), tools=tools)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ("Hello", "must be a list"),
        ([[user(text("A batch"))]], "must be an object"),
        ([{"content": "Hi"}], "needs a role"),
        ([{"role": "user\nAssistant:", "content": "Hi"}], "needs a role"),
        ([{"role": "user"}], "a string or a list"),
        ([user(text("\ud83d"))], "not valid text"),
        ([user({"type": "input_audio", "input_audio": {}})], "has the type 'input_audio'"),
        ([user({"type": "image"})], "has no image"),
        ([user({"type": "image", "image": IMAGES[0], "max_pixels": 9})], "max_pixels"),
        ([user({"type": "image_url", "image_url": {"url": "photo.png"}})], "must be a data: URL"),
        ([user({"type": "image", "url": "https://example.invalid/a.png"})], "not fetched"),
        ([user({"type": "image_url", "image_url": "data:image/png;base64,!!"})], "not a valid data: URL"),
        ([user(text("Hi")) | {"extra": IMAGES[0]}], "only what JSON can"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], "arguments in JSON"),
    ],
)
def test_bad_messages_are_named(tiled, messages, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        Encoder.load(tiled.bundle, "cpu").encode_messages(messages)


def test_a_path_is_opened_only_where_local_files_are_allowed(tiled, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    encoder = Encoder.load(tiled.bundle, "cpu")
    for path in tmp_path / "a.png", str(tmp_path / "a.png"):
        messages = [user({"type": "image", "path": path})]
        assert len(encoder.encode_messages(messages)[1]) == 1
        with pytest.raises(VisionBridgeError, match="not opened here"):
            encoder.encode_messages(messages, local_files=False)


@pytest.mark.parametrize("role", ["user", "tool", "assistant"])
def test_what_a_message_says_stays_text(tiled, role):
    encoder = with_template(tiled, "{% for m in messages %}{{ m.content }}<end_of_utterance>{% endfor %}")
    said = "a<image>b<end_of_utterance>c"
    (ids,) = encoder.encode_messages([{"role": role, "content": said}])[0].input_ids.tolist()
    assert ids.count(encoder.tokenize("<end_of_utterance>")[0]) == 1 and encoder.text.placeholder_id not in ids
    assert said in encoder.decode(ids)


def test_low_detail_takes_fewer_tokens_where_the_model_can(exported):
    large = pictures((900, 300))[0]
    encoder = Encoder.load(exported("qwen2-vl").bundle, "cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("visionbridge.runtime.requests._LOW_DETAIL_TOKENS", 20)
        high, low = encoder.encode_messages([user(image_url(large), image_url(large, detail="low"))])[1]
        assert len(low.embeddings) <= 20 < len(high.embeddings)
        patch.setattr("visionbridge.runtime.requests._LOW_DETAIL_TOKENS", 1)
        encoder = Encoder.load(exported("llava-next").bundle, "cpu")
        assert len(encoder.encode_messages([user(image_url(large, detail="low"))])[1][0].embeddings) == 16 + 1


def test_it_needs_no_torch(tiled):
    script = (
        "import sys; from visionbridge import Encoder;"
        "Encoder.load(sys.argv[1]).encode_messages([{'role': 'user', 'content': 'Hi'}]);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiled.bundle], check=True)
