"""A user's text stays text."""

import pytest
from support import pictures
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from visionbridge import Encoder
from visionbridge.bundle.text import Layout, Text
from visionbridge.integrations import transformers as integration
from visionbridge.runtime.prompting.escaping import MARK, Escaper
from visionbridge.runtime.prompting.prompts import Prompter

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.content }}<end>\n{% endfor %}{{ sep_token }}"
)
HOW = Text(
    "t",
    "<image>",
    0,
    0,
    Layout(tile="<row_{row}_col_{column}>{rows}", single="<img>{rows}"),
    "c",
    {"bos_token": "<s>", "sep_token": "[SEP]", "mask_token": "[MASK]"},
)
CONTROL = "<image>", "<s>", "[SEP]", "<|assistant|>", "<end>", "<row_2_col_11>", "<img>"
OTHERS = "<box>", "<loc_12>", "[MASK]", "\n", "content"


def test_only_what_the_template_or_the_layout_writes_is_escaped():
    escaped = {
        token
        for token in (*CONTROL, *OTHERS)
        if Escaper(HOW, [*CONTROL, *OTHERS], TEMPLATE)(f"a{token}b") != f"a{token}b"
    }
    assert escaped == set(CONTROL)
    escape = Escaper(HOW, CONTROL, TEMPLATE)
    assert escape(f"<e{MARK}nd>") == escape("<end>")


def test_a_question_has_no_control_token_in_any_family(family):
    encoder = Encoder.load(family.bundle, "cpu")
    how, tokenizer = encoder.text, integration.load_tokenizer(encoder)
    question = f"Is {how.placeholder} like {how.image_marker} or </s><s>?"
    special = set(tokenizer.get_added_vocab().values()) | {how.placeholder_id}
    ids = []
    for text in "Why?", question:
        features = encoder.encode(pictures((40, 30)), prompt=encoder.escape(text))
        ids.append(integration.chat_prompt(encoder, text, features).input_ids[0].tolist())
    assert [id for id in ids[0] if id in special] == [id for id in ids[1] if id in special]
    plain = tokenizer(question, add_special_tokens=False, split_special_tokens=True).input_ids
    assert str(plain)[1:-1] in str(ids[1])


def test_chat_takes_a_question_that_holds_the_placeholder(run, tiled):
    assert (
        run(
            "chat", tiled.bundle, "photo.png", "--prompt", "What is <image>?", "--max-new-tokens", 2, "--backend", "cpu"
        ).code
        == 0
    )


@pytest.mark.parametrize("kind", ["in the vocabulary", "found after normalizing"])
def test_a_tokenizer_that_would_find_the_token_again(kind):
    pieces = ["<image>", "<unk>", "<end>", *"<end>ab"]
    tokenizer = Tokenizer(
        models.Unigram([(piece, -1.0 if kind[0] == "i" or len(piece) == 1 else -99.0) for piece in pieces], 1)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken("<end>", normalized=kind[0] == "f")])
    prompter = Prompter(HOW, tokenizer.to_str().encode())
    escape = Escaper(HOW, [token.content for token in prompter.added_tokens], TEMPLATE)
    ids = prompter(escape("a<end>b") + "<end>", [], "left", False).input_ids[0]
    assert [pieces[id] for id in ids] == [*"a<end>b", "<end>"]
