"""From process start to being ready, each time in a new interpreter."""

import subprocess
import sys

from visionbridge.errors import VisionBridgeError

OURS = """
from visionbridge import Encoder
ready = Encoder.load(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
"""
TRANSFORMERS = """
from transformers import AutoModelForImageTextToText, AutoProcessor
source = dict(pretrained_model_name_or_path=sys.argv[1], revision=sys.argv[2] or None, trust_remote_code=False)
ready = AutoProcessor.from_pretrained(**source, local_files_only=True)
ready = AutoModelForImageTextToText.from_pretrained(**source, local_files_only=True, dtype=sys.argv[3]).to(sys.argv[4])
"""
# Not getrusage, whose peak a child inherits from its parent.
_REPORT = """
status = open("/proc/self/status").read() if sys.platform == "linux" else "VmHWM: 0"
print(status.partition("VmHWM:")[2].split()[0], flush=True)
import os; os._exit(0)
"""


def start(program: str, *arguments: str) -> int:
    """Run one of the programs above. Returns its peak resident bytes, or 0 where the system does not say."""
    command = [sys.executable, "-c", f"import sys\n{program}{_REPORT}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise VisionBridgeError(f"Start-up could not be timed: {''.join(done.stderr.splitlines()[-1:])}")
    return int(done.stdout.split()[-1]) * 1024
