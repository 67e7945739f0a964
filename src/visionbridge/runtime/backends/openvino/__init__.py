"""The `openvino` backend: BF16 where the processor has it, and INT8 with its attention in BF16."""
