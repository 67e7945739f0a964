"""A stretched table of positions, against PyTorch's interpolation."""

import pytest
import torch

from visionbridge import VisionBridgeError
from visionbridge.export.encoders.merged_patches import PositionTable

TABLE = torch.randn(49, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("grid", [(1, 1), (2, 30), (7, 7), (19, 4)])
def test_it_equals_pytorchs_interpolation(mode, align_corners, grid):
    patches = torch.cartesian_prod(*map(torch.arange, grid))
    found = PositionTable(TABLE, mode, align_corners)(torch.zeros(1, len(patches), 5), patches)
    expected = torch.nn.functional.interpolate(
        TABLE.T.reshape(1, 5, 7, 7), grid, mode=mode, align_corners=align_corners
    )
    torch.testing.assert_close(found, expected.flatten(2).mT, atol=1e-5, rtol=0)


def test_another_interpolation_is_refused():
    with pytest.raises(VisionBridgeError, match="'nearest' interpolation"):
        PositionTable(TABLE, "nearest")
