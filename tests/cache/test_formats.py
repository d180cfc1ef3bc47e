import hashlib

import pytest
import torch

from fp4_backend import PagedBatch, PagedCache, RingIndex, paged_append, plan_ring
from fp4_backend.cache import formats
from fp4_backend.cache.formats import PageFormat
from fp4_backend.options import Options


@pytest.mark.parametrize(("head_size", "size"), [(64, 80), (128, 154), (256, 302)])
def test_bytes_a_token(head_size, size):
    assert PageFormat(head_size).token_bytes == size
    assert PageFormat(head_size).page_bytes == 64 * size


@pytest.mark.parametrize(
    ("given", "preset", "stored"),
    [
        ((192, 128), "default", (192, 128, 192)),
        ((160, 100), "default", (192, 128, 192)),
        ((96, 64), "default", (128, 64, 118)),
        ((96, 80), "default", (128, 128, 154)),
        ((192, 192), "default", (256, 256, 302)),
        ((192, 128), "accurate", (256, 256, 446)),
        ((128, 64), "native", (128, 128, 154)),
    ],
)
def test_only_the_default_preset_stores_smaller_values(given, preset, stored):
    pages = PageFormat.for_heads(given[0], Options.parse({"preset": preset}), given[1])
    assert (pages.head_size, pages.value_size, pages.token_bytes) == stored


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_size": 192}, "head size 192 is not supported"),
        ({"head_size": 64, "value_size": 128}, "at most the head size"),
        ({"head_size": 192, "value_size": 128, "summaries": True}, "of one size"),
        ({"head_size": 128, "value_size": 64, "residual_planes": "keys"}, "of one size"),
    ],
)
def test_sizes_without_a_format_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        PageFormat(**settings)


@pytest.mark.parametrize("sizes", [*zip(formats.HEAD_SIZES, formats.HEAD_SIZES, strict=True), (192, 128), (256, 64)])
@pytest.mark.parametrize("tokens", [32, 64])
def test_every_byte_belongs_to_exactly_one_token(sizes, tokens):
    pages = PageFormat(sizes[0], value_size=sizes[1])
    sides = pages.row_offsets(tokens, torch.device("cpu"))
    offsets = torch.cat([section.flatten() for side in sides for section in vars(side).values()])
    assert offsets.sort().values.tolist() == list(range(pages.tiles_bytes(tokens)))


@pytest.mark.parametrize(("planes", "sizes"), [("keys", [116, 226, 446]), ("both", [152, 298, 590])])
def test_residual_planes_fill_the_rest_of_a_larger_page(planes, sizes):
    assert [PageFormat(head_size, planes).token_bytes for head_size in formats.HEAD_SIZES[:3]] == sizes
    with pytest.raises(ValueError, match="heads up to 256"):
        PageFormat(512, planes)
    for head_size, size in zip(formats.HEAD_SIZES[:3], sizes, strict=True):
        sides = PageFormat(head_size, planes).residual_offsets(torch.device("cpu"))
        offsets = torch.cat([section.flatten() for side in sides for section in (side.codes, side.scales)])
        assert offsets.sort().values.tolist() == list(range(PageFormat(head_size).page_bytes, 64 * size))


def test_every_byte_is_a_pair_of_codes():
    packed = torch.arange(256).byte()
    assert torch.equal(formats.pack_codes(formats.unpack_codes(packed)), packed)
    assert formats.pack_codes(torch.tensor([0b1001, 0b0000, 0b0000, 0b1001]).byte()).tolist() == [0x82, 0x11]


@pytest.mark.parametrize(
    ("head_size", "planes", "digest"),
    [
        (64, None, "274c6dbbcdbdbac8"),
        (128, None, "8e66ca32cd88ec76"),
        (256, None, "9b820de6667b62b5"),
        (128, "keys", "1e739b2d00054f8c"),
        (64, "both", "668d204333ae7e7f"),
        ((192, 128), None, "50435b2a204daf0e"),
    ],
)
def test_version_1_pages_never_change(head_size, planes, digest):
    """Pages outlive the process through offloading: other bytes need another FORMAT_VERSION."""
    head_size, value_size = head_size if isinstance(head_size, tuple) else (head_size, head_size)
    numbers = torch.arange(2 * 64 * head_size) ** 2 * 7919 % 509 - 254
    key, value = (numbers / 64).bfloat16().view(2, 64, 1, head_size)
    recipe = {"value_size": value_size, "refit_keys": False, "residual_planes": planes}
    cache = PagedCache.allocate(1, 1, head_size, RingIndex.allocate(1), **recipe)
    batch = PagedBatch.from_lengths([64], [64], torch.tensor([[0]]))
    plan_ring(cache.ring, batch)
    paged_append(key, value[..., :value_size], cache, batch)
    assert formats.FORMAT_VERSION == 1
    assert hashlib.sha256(cache.pages.numpy().tobytes()).hexdigest()[:16] == digest
