"""The OCI rules for layers, judged by umoci."""

import gzip
import io

from agentenv_plugins.ext4.writer import apply_tar, format_image
from tests.images.trees import check_disk, random_image


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(300 if metafunc.config.getoption("full") else 10))


def test_a_random_stack_gives_the_tree_that_umoci_makes(tmp_path, seed):
    image, disk = random_image(seed), tmp_path / "disk"
    format_image(disk, 64 << 20)
    for layer in image.layers:
        plain = gzip.decompress(layer.blob) if "gzip" in layer.media_type else layer.blob
        apply_tar(disk, io.BytesIO(plain), whiteouts=True)
    check_disk(disk, image, tmp_path)
