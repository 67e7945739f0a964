"""The errors that visionbridge raises on purpose. Each message names the cause and, where there is one, the fix."""


class VisionBridgeError(Exception):
    """Bad input or set-up. Commands exit with code 2."""


class GateError(VisionBridgeError):
    """Results differ from PyTorch's by more than a gate allows. Commands exit with code 1."""


class UnavailableError(VisionBridgeError):
    """This machine lacks something: a package, a GPU, or an engine that suits it."""


class BackendError(VisionBridgeError):
    """ONNX Runtime, TensorRT or CUDA failed on input that was sound."""


class BudgetError(VisionBridgeError):
    """A sound image cannot be brought within `max_tokens`."""


class ContextError(VisionBridgeError):
    """A prompt leaves no room for an answer in the LLM's context."""


class NoSourceError(VisionBridgeError):
    """The model that a bundle came from cannot be found without being named."""


def shortened(value: object, length: int = 60) -> str:
    """What a caller gave, to quote in an error. It may be as long as an image."""
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]}..."


def summary(error: BaseException, line: int = 0) -> str:
    """One line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[line].strip() if lines else type(error).__name__
