"""The table in docs/families.md, against the families themselves."""

import re
from pathlib import Path

from visionbridge.export.families import find_family, model_types

PAGE = (Path(__file__).parents[3] / "docs/families.md").read_text("utf-8")
CELLS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.splitlines()]
ROWS = [(re.findall("`(.+?)`", row[1]), *row[2:]) for row in CELLS if len(row) == 6 and row[1].startswith("`")][1:]
REFUSING = "idefics3", "kimi_k25", "qwen3_omni_moe_thinker"  # whose families say why they take no video


def test_it_lists_every_model_type_and_no_other():
    assert sorted({name for names, *_ in ROWS for name in names}) == model_types()


def test_it_says_which_take_video_and_which_weights_were_run():
    for names, _, video, _, weights in ROWS:
        assert {find_family(name).video is not None and name not in REFUSING for name in names} == {bool(video)}, names
        assert weights in ("Real", "Full size", "Tiny")
