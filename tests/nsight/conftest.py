import shutil

import pytest

from support import SHARED, need


@pytest.fixture(scope="session")
def real():
    folder = SHARED / "data" / "nsys"
    need(folder.is_dir(), "the real captures are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def nsys():
    need(shutil.which("nsys"), "nsys is not on PATH")
