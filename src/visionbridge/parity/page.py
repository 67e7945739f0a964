"""A report as one HTML page, with no script and no outside file."""

import base64
import math
from html import escape
from pathlib import Path

from visionbridge.bundle.limits import describe, limit_of
from visionbridge.bundle.manifest import GateResult
from visionbridge.parity.results import ImageResult, LayerResult, Report, VariantResult, VideoResult

_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
    "style-src 'unsafe-inline'\">"
)
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #1b1f24 }
h1, h3, td { overflow-wrap: anywhere } h2 { border-top: 1px solid #ccd; padding-top: 1em }
table { border-collapse: collapse; margin: .6em 0 }
td, th { padding: .15em 1.2em .15em 0; text-align: left; vertical-align: top }
.pass { color: #11662f } .fail { color: #b3141d; font-weight: 600 } .quiet { color: #59636e }
.bar { height: .8em; background: #4a78c2 } .fail .bar { background: #b3141d }
.track { width: 380px; vertical-align: middle }
.pictures { display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start }
figure { margin: 0 } figure div { position: relative; line-height: 0 } img { height: 300px; max-width: 100% }
svg { position: absolute; inset: 0; width: 100%; height: 100% } rect { fill: #f0f }
.answers { width: 100%; table-layout: fixed } .answers td { white-space: pre-wrap; border-top: 1px solid #e3e5ea }
"""
_FLOOR = 1e-12


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()


def render(report: Report) -> str:
    verdict = "Passed" if report.passed else "Failed"
    return "".join(
        [
            _HEAD,
            f"<title>{verdict}: {escape(report.bundle)}</title><style>{_STYLE}</style>",
            f'<h1><span class="{_mark(report.passed)}">{verdict}</span>: {escape(report.bundle)}</h1>',
            "<p>Compared with its source in PyTorch, FP32.</p>" * (not report.probes_only),
            "<table>",
            *(f"<tr><th>{escape(name)}<td>{escape(value)}" for name, value in report.facts()),
            "</table>",
            *(f"<p>{escape(note)}</p>" for note in report.notes),
            *(f'<p class="fail">{v.precision}: {escape(v.fault)}</p>' for v in report.variants if v.fault),
            *(_variant(variant, report) for variant in report.variants),
        ]
    )


def _mark(passed: bool) -> str:
    return "pass" if passed else "fail"


def _variant(variant: VariantResult, report: Report) -> str:
    parts = [f"<h2>{variant.precision}: {escape(variant.description)}</h2>"]
    parts += ["<table><tr><th>Gate<th>Measure<th>Value<th>Limit<th>", *map(_gate, variant.gates), "</table>"]
    if variant.layers:
        parts += [
            '<h3>Error by layer</h3><p class="quiet">1 &minus; mean cosine on the worst tile, with the graph run '
            "on the CPU. The bars are on a logarithmic scale from 10<sup>&minus;12</sup> to 1.</p><table>",
            *map(_layer, variant.layers),
            "</table>",
        ]
    scale = _token_limit(variant)
    if any(image.token_errors for image in (*variant.images, *variant.videos)):
        parts.append(
            '<h3>Error by token</h3><p class="quiet">Magenta grows with the angle between the embeddings, and is '
            f"full at the gate's limit for one token, 1 &minus; cosine = {scale:.2g}. Tiles that were not compared are "
            "greyed.</p>"
        )
    parts += [_image(image, files, scale) for image, files in zip(variant.images, report.pictures, strict=False)]
    parts += [_video(video, shown, scale) for video, shown in zip(variant.videos, report.frames, strict=False)]
    return "".join(parts)


def _token_limit(variant: VariantResult) -> float:
    """The gate's limit for one token, as 1 - cosine. A relative error e turns a token by about e squared over 2."""
    limits = {limit.metric: limit.bound for gate in variant.gates for limit in gate.limits}
    return max(
        1 - limits["worst_cosine"] if "worst_cosine" in limits else limits.get("relative_error", 1) ** 2 / 2, _FLOOR
    )


def _gate(gate: GateResult) -> str:
    name = escape(gate.gate) + ", simulated" * gate.simulated
    if not gate.metrics:
        return f'<tr class="fail"><td>{name}<td colspan="3">{escape(gate.failures[0])}<td>fail'
    rows: list[str] = []
    for metric, value in gate.metrics.items():
        limit = limit_of(gate, metric)
        mark = "" if limit is None else _mark(limit.holds(value))
        cells = "" if rows else name, metric.replace("_", " "), describe(metric, value), escape(str(limit or ""))
        rows.append(f'<tr><td>{"<td>".join(cells)}<td class="{mark}">{mark}')
    return "".join(rows)


def _layer(layer: LayerResult) -> str:
    share = 1 if layer.error is None else min(1 - math.log(max(layer.error, _FLOOR)) / math.log(_FLOOR), 1)
    value = "not finite, or of another shape" if layer.error is None else f"{layer.error:.1e}"
    return (
        f'<tr class="{"fail" * layer.diverges}"><td>{escape(layer.name)}'
        f'<td class="track"><div class="bar" style="width:{share:.1%}"></div><td>{value}'
    )


def _image(image: ImageResult, files: list[bytes], scale: float) -> str:
    last = 0 if image.whole else image.grid[0] * image.grid[1]
    views = [(0, image.grid, "The tiles"), (last, (1, 1), "The whole image")]
    views = views[:1] if last == len(image.views) > 0 else views[-len(files) :]
    figures = [
        _figure(file, _overlay(image, first, grid, scale), caption)
        for file, (first, grid, caption) in zip(files, views, strict=True)
    ]
    return _section(image, figures)


def _video(video: VideoResult, shown: list[tuple[list[float], bytes]], scale: float) -> str:
    figures = [
        _figure(file, _overlay(video, item, (1, 1), scale), ", paired with ".join(f"{time:.2f} s" for time in times))
        for item, (times, file) in enumerate(shown)
    ]
    return _section(video, figures, f"{len(video.timestamps)} of {video.frames} frames: ")


def _figure(file: bytes, overlay: str, caption: str) -> str:
    return (
        f'<figure><div><img alt="" src="data:image/jpeg;base64,{base64.b64encode(file).decode()}">'
        f'{overlay}</div><figcaption class="quiet">{caption}</figcaption></figure>'
    )


def _section(image: ImageResult, figures: list[str], scope: str = "") -> str:
    metrics = image.rows.metrics
    summary = ", ".join(f"{m.replace('_', ' ')} {describe(m, v)}" for m, v in metrics.items()) or image.rows.failures[0]
    answers = "".join(
        f"<tr><td>{escape(answer.question)}<td>{escape(answer.reference)}"
        f"<td>{escape(answer.ours)}<td>{'same' if answer.ours == answer.reference else '<b>differs</b>'}"
        for answer in image.answers
    )
    summary = scope + summary
    head = '<table class="answers"><tr><th style="width:18%">Question<th>PyTorch<th>This bundle<th style="width:6%">'
    return (
        f'<h3>{escape(image.name)}</h3><p class="{"quiet" if image.rows.passed else "fail"}">{escape(summary)}</p>'
        f'<div class="pictures">{"".join(figures)}</div>{answers and head + answers + "</table>"}'
    )


def _overlay(image: ImageResult, first: int, grid: tuple[int, int], scale: float) -> str:
    if not image.token_errors:
        return ""
    cells = []
    for index in range(grid[0] * grid[1]):
        top, left = divmod(index, grid[1])
        errors = image.token_errors.get(first + index)
        if errors is None:
            cells.append(f'<rect x="{left}" y="{top}" width="1" height="1" style="fill:#888" opacity=".6"/>')
            continue
        # The last tokens fill a square, row by row: a class token may come before them, or the first be dropped.
        side = round(math.sqrt(len(errors)))
        down, across = image.views[first + index] if image.views else image.grid if image.whole else (side, side)
        for token, error in enumerate(errors, down * across - len(errors)):
            if token >= 0:
                y, x = top + token // across / down, left + token % across / across
                cells.append(
                    f'<rect x="{x:.4f}" y="{y:.4f}" width="{1 / across:.4f}" height="{1 / down:.4f}" '
                    f'opacity="{0.85 * math.sqrt(min(error / scale, 1)):.2f}"><title>{error:.1e}</title></rect>'
                )
    return f'<svg viewBox="0 0 {grid[1]} {grid[0]}" preserveAspectRatio="none">{"".join(cells)}</svg>'
