"""What the native rules share whose tower may take a video's frames in pairs."""

from visionbridge.geometry.rule import NativeRule, SymbolicShape


class PairingRule(NativeRule, frozen=True):
    """With `frames_in_item` at 2, the graph also takes a pair: the first frame's merged patches, then the second's."""

    def graph_inputs(self) -> dict[str, SymbolicShape]:
        inputs = super().graph_inputs()
        if self.frames_in_item > 1:
            inputs["pixels"] = ("batch", "patches", *inputs["pixels"][2:])
        return inputs

    def table_axes(self, tokens: int) -> dict[str, tuple[int, int]]:
        return {"patches": (-(-tokens // 2), tokens)} if self.frames_in_item > 1 else {}
