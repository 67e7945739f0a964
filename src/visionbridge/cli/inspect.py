from typing import TYPE_CHECKING

from visionbridge.cli.options import BundlePath, Json
from visionbridge.cli.tables import describe_engine, print_gates, print_table

if TYPE_CHECKING:
    from visionbridge.bundle.folder import Bundle


def inspect(bundle: BundlePath, as_json: Json = False) -> None:
    """Show what a bundle holds, and the gates that it passed at export.

    \b
    Example:
      visionbridge inspect smolvlm
    """
    from visionbridge.bundle.folder import Bundle
    from visionbridge.bundle.manifest import to_json

    opened = Bundle.open(bundle)
    for name in opened.manifest.files if opened.hub is None else ():
        opened.path(name)
    if as_json:
        print(to_json(opened.manifest).decode(), end="")
    else:
        print_bundle(opened)


def print_bundle(bundle: "Bundle") -> None:
    manifest = bundle.manifest
    source = manifest.source
    revision = f" at {source.revision[:10]}" if source.revision else ""
    rows = [("Bundle", bundle.location), ("Source", f"{source.name}{revision} ({source.family})")]
    rows += [(role.capitalize(), part.name) for role, part in source.parts.items()]
    rows += [("Setting", f"{key}={value}") for key, value in source.settings.items()]
    rows += [("Processor", f"{key}={value}") for key, value in source.processor_overrides.items()]
    for label, tensors in ("Input", manifest.inputs), ("Output", [manifest.output]):
        rows += [(label, f"{tensor.name}: {tensor.dtype} [{', '.join(map(str, tensor.shape))}]") for tensor in tensors]
    if video := manifest.video:
        rate = f"{video.sampling.fps:g} frames a second, " if video.sampling.fps else ""
        rows.append(("Video", f"{rate}up to {video.sampling.most} frames"))
    elif manifest.geometry is not None:
        rows.append(("Video", f"none. {manifest.no_video or 'This bundle is from before video.'}"))
    for precision, variant in manifest.variants.items():
        text = f"{precision}, {manifest.files[variant.weights].size / 1e6:.0f} MB"
        if done := variant.quantization:
            text += (
                f"; {done.linear_share:.1%} of the linear layers' work in 8 bits, {done.float_layers} layers in float"
            )
        rows.append(("Variant", text))
    rows += [("Engine", describe_engine(engine)) for engine in manifest.engines] or [("Engine", "none")]
    print_table(rows)
    print()
    print_gates(manifest.parity)
