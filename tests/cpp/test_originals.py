"""The C++ runtime on a bundle of LLaVA-1.6 as its authors saved it, whose rule truncates as it drops the padding."""

from native import assert_same_rows, request_for
from original_layouts import LAYOUTS
from support import encoded, pictures

from visionbridge import Encoder
from visionbridge.export import export_model


def test_it_keeps_the_rows_that_the_authors_do(drive, tmp_path):
    authors = LAYOUTS["llava-v1.6-vicuna-7b"](tmp_path / "llava-v1.6")
    export_model(tmp_path / "llava-v1.6", tmp_path / "bundle", precision="fp32", engine=False)
    sizes, files = [[1408, 792], [792, 1408], [352, 110], [300, 300]], list(map(encoded, pictures((704, 396))))
    request = request_for(tmp_path, files)
    (answer,) = drive({"bundle": tmp_path / "bundle", "sizes": sizes, "encode": [request]})
    kept = [authors.kept(*size) for size in sizes]
    assert [size["shape"][0] for size in answer["sizes"]] == [576 + len(ys) * (len(xs) + 1) for ys, xs in kept]
    encoder = Encoder.load(tmp_path / "bundle", "cpu")
    assert_same_rows(encoder, encoder.encode(files), request["out"])
