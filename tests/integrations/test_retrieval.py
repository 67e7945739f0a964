"""ColPali and ColQwen2 are held to their own embeddings of pages and queries."""

from functools import cache

import peft
import published
import pytest
import torch
from support import pictures
from tiny import HIDDEN, MODELS, wrappers
from tiny.recipe import QWEN

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.integrations.retrieval import Retriever

PAGES = pictures((90, 60), (40, 100), (200, 260))
QUERIES = ["What was the total?", "Who?"]
both = pytest.mark.parametrize("name", ["colpali", "colqwen2"])


@cache
def loaded(bundle):
    encoder = Encoder.load(bundle, "cpu", "fp32")
    return encoder, Retriever(encoder)


@torch.no_grad()
def own(model, processor, **given):
    return model(**processor(**given)).embeddings[0]


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@both
def test_a_padded_batch_gives_each_pages_and_querys_own_embeddings_and_scores(exported, name):
    source = exported(name)
    encoder, retriever = loaded(source.bundle)
    assert not any(part in key for key in retriever.model.state_dict() for part in ("vis", "projector"))
    pages, queries = retriever.embed_pages(encoder.encode(PAGES)), retriever.embed_queries(QUERIES)
    own_pages = [own(source.model, source.processor, images=[page]) for page in PAGES]
    own_queries = [own(source.model, source.processor, text=[query]) for query in QUERIES]
    assert_close(pages, own_pages)
    assert_close(queries, own_queries)
    expected = [[source.processor.score_retrieval([q], [p]).item() for p in own_pages] for q in own_queries]
    torch.testing.assert_close(retriever.scores(queries, pages), torch.tensor(expected), atol=1e-3, rtol=0)
    assert retriever.embed_pages([]) == retriever.embed_queries([]) == []


@torch.no_grad()
def test_colqwen2_can_be_given_the_positions_of_the_model_that_it_wraps(exported):
    source = exported("colqwen2")
    (encoder, retriever), inputs = loaded(source.bundle), source.processor(images=PAGES[:1])
    ids = inputs["input_ids"]
    types = (ids == encoder.text.placeholder_id).int()
    positions, _ = source.model.vlm.get_rope_index(
        ids, mm_token_type_ids=types, image_grid_thw=inputs["image_grid_thw"]
    )
    features = encoder.encode(PAGES)
    ours = retriever.embed_pages(features, mrope=True)[0]
    assert_close(ours, source.model(**inputs, position_ids=positions).embeddings[0])
    assert not torch.allclose(ours, retriever.embed_pages(features)[0], atol=1e-2)


def test_colqwen2_may_wrap_qwen_2_5(tmp_path):
    vision = {**QWEN, "depth": 2, "out_hidden_size": HIDDEN, "window_size": 32, "fullatt_block_indexes": [1]}
    model, processor = wrappers.colqwen2("Qwen2_5_VL", vision)
    model.save_pretrained(tmp_path / "model")
    export_model(model, tmp_path / "bundle", processor, "fp32", engine=False)
    encoder = Encoder.load(tmp_path / "bundle", "cpu")
    ours = Retriever(encoder, tmp_path / "model", processor).embed_pages(encoder.encode(PAGES[:1]))
    assert_close(ours, [own(model, processor, images=PAGES[:1])])


@both
@pytest.mark.parametrize("reduction", ["average", "max", "select"])
def test_a_reduced_page_has_as_many_fewer_embeddings(exported, name, reduction):
    encoder, retriever = loaded(exported(name).bundle)
    budget = encoder.count_tokens(*PAGES[2].size) * 2 // 3
    features = [*encoder.encode(PAGES[2:]), *encoder.encode(PAGES[2:], max_tokens=budget, reduction=reduction)]
    whole, reduced = retriever.embed_pages(features)
    assert len(features[1].embeddings) == encoder.count_tokens(*PAGES[2].size, budget, reduction) <= budget
    assert len(whole) - len(reduced) == len(features[0].embeddings) - len(features[1].embeddings)
    assert_close(reduced.norm(dim=1), torch.ones(len(reduced)))


def test_what_belongs_to_another_model_is_refused(exported, tiled):
    (encoder, retriever), other = loaded(exported("colpali").bundle), exported("colqwen2")
    with pytest.raises(VisionBridgeError, match="tower"):
        retriever.embed_pages(loaded(other.bundle)[0].encode(PAGES))
    with pytest.raises(VisionBridgeError, match="no positions in two dimensions"):
        retriever.embed_pages(encoder.encode(PAGES), mrope=True)
    with pytest.raises(VisionBridgeError, match="is a colqwen2"):
        Retriever(encoder, other.checkpoint)
    with pytest.raises(VisionBridgeError, match="no embeddings for search"):
        Retriever(Encoder.load(tiled.bundle, "cpu"))


def test_another_wrapped_model_is_refused(tmp_path):
    folder = published.save("colqwen2", *wrappers.colqwen2(), tmp_path / "model")
    published.edit_json(folder / "config.json", lambda config: config.update(vlm_config={"model_type": "qwen3_vl"}))
    with pytest.raises(VisionBridgeError, match="wraps a qwen3_vl model, which is not supported"):
        export_model(folder, tmp_path / "bundle", engine=False)


def test_an_adapter_is_merged_into_the_tower_the_llm_and_the_head(exported, tmp_path):
    source, (model, processor) = exported("colpali"), MODELS["colpali"]()
    torch.manual_seed(0)
    targets = ["q_proj", "embedding_proj_layer"]
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    export_model(source.checkpoint, tmp_path / "bundle", None, "fp32", adapter=tmp_path / "adapter", engine=False)
    encoder, retriever = loaded(tmp_path / "bundle")
    (ours,) = retriever.embed_pages(encoder.encode(PAGES[:1]))
    assert_close(ours, own(tuned, processor, images=PAGES[:1]))
    assert not torch.allclose(ours, own(source.model, processor, images=PAGES[:1]), atol=1e-2)
