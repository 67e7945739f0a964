from functools import partial

import native
import pytest


@pytest.fixture(params=native.BUILDS)
def drive(request, tmp_path):
    return partial(native.drive, request.param, tmp_path)
