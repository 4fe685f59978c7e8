import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dfisher.errors import BadImageError, DfisherError
from dfisher.sources.decoding import DecodedImage, decode_image
from dfisher.sources.listing import list_source
from dfisher.sources.loading import load_image, load_listed_images


def encode_image(image, file_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **({} if file_format == "TIFF" else {"quality": 95}), **options)
    return file.getvalue()


def compute_mean_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def build_exif(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x010F], exif[0x0112] = "camera", orientation
    return exif


def overwrite_bytes(content, marker, offset, replacement):
    start = content.index(marker) + offset
    return content[:start] + replacement + content[start + len(replacement) :]


_rng = np.random.default_rng(0)
RGB = cv2.resize(_rng.integers(30, 220, (4, 5, 3), np.uint8), (200, 152))
RGB += _rng.integers(0, 30, (152, 200, 1), np.uint8)
PHOTO = Image.fromarray(RGB)
GREY = np.asarray(PHOTO.convert("L"))
JPEG, PROGRESSIVE, PNG = (
    encode_image(PHOTO),
    encode_image(PHOTO, progressive=True),
    encode_image(PHOTO, "PNG"),
)
BODY, END, MIDDLE = JPEG[:-2], JPEG[-2:], len(JPEG) // 2
JUNK_IN_HEADER = JPEG.replace(b"\xff\xdb", b"junk\xff\xdb", 1)

VALID = {
    "baseline": JPEG,
    "progressive": PROGRESSIVE,
    "restart markers": encode_image(PHOTO, restart_marker_rows=1),
    "cmyk": encode_image(PHOTO.convert("CMYK")),
    "ycck": simplejpeg.encode_jpeg(~np.asarray(PHOTO.convert("CMYK")), 95, "CMYK"),
    "grey": encode_image(PHOTO.convert("L")),
    "corrupt exif": encode_image(PHOTO, exif=b"Exif\0\0II*\0\xf0\xf0\xf0\xf0"),
    "16-bit png": encode_image(Image.fromarray(GREY * np.uint16(257)), "PNG"),
    "float tiff": encode_image(Image.fromarray(GREY / np.float32(255)), "TIFF"),
    "palette": encode_image(PHOTO.quantize(), "PNG", transparency=bytes([255] * 256)),
    "transparent": encode_image(Image.fromarray(np.dstack([RGB, 0 * GREY])), "PNG"),
    "tiff": encode_image(PHOTO, "TIFF"),
    **{
        file_format: encode_image(PHOTO, file_format)
        for file_format in ("PNG", "GIF", "WEBP", "BMP", "AVIF", "PPM")
    },
}
HARMLESS_DEFECTS = {
    "a trailer": JPEG + b"trailer" * 9,
    "no end marker": BODY,
    "half an end marker": JPEG[:-1],
    "zeros before the end": BODY + bytes(300) + END,
    "zeros for the end": BODY + bytes(300),
    "stray bytes before the end": BODY + b"stray bytes" + END,
    "junk in the header": JUNK_IN_HEADER,
    "unknown JFIF version": overwrite_bytes(JPEG, b"JFIF\0", 5, b"\x07"),
    "zeroed scan parameters": overwrite_bytes(JPEG, b"\xff\xda", 11, bytes(3)),
}
CORRUPT = {
    "truncated": (JPEG[:MIDDLE], "truncated"),
    "truncated near the end": (JPEG[:-40], "truncated"),
    "truncated in the header": (JPEG[:100], "Truncated"),
    "truncated and closed": (JPEG[:MIDDLE] + END, "truncated"),
    "truncated, zero-filled": (JPEG[:MIDDLE] + bytes(len(JPEG)), "JPEG"),
    "truncated, zero-filled and closed": (JPEG[:MIDDLE] + bytes(len(JPEG)) + END, "JPEG"),
    "truncated after a harmless defect": (JUNK_IN_HEADER[:MIDDLE], "truncated"),
    "truncated progressive": (PROGRESSIVE[: len(PROGRESSIVE) // 2], "truncated"),
    "truncated between scans": (PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")], "truncated"),
    "zeroed middle": (JPEG[:MIDDLE] + bytes(2048) + JPEG[MIDDLE + 2048 :], "JPEG"),
    "truncated png": (PNG[: len(PNG) // 2], "truncated"),
    "empty": (b"", "empty"),
    "web page": (b"\n<html>Not found</html>", "HTML"),
    "text": (b"not an image", "not an image"),
}


@pytest.mark.parametrize("name", VALID)
def test_valid_file_decodes_to_the_reference_pixels(name):
    image = decode_image(VALID[name])
    colourless = name in ("grey", "16-bit png", "float tiff")
    grey, rgb = GREY, RGB
    if name == "palette":  # The quantisation error is the encoder's.
        grey, rgb = (np.asarray(PHOTO.quantize().convert(mode)) for mode in ("L", "RGB"))
    assert compute_mean_error(image.grey, grey) < 4
    assert compute_mean_error(image.rgb, np.dstack([grey] * 3) if colourless else rgb) < 7
    for plane in (image.grey, image.rgb):
        assert plane.dtype == np.uint8
        assert plane.flags.c_contiguous


@pytest.mark.parametrize("name", HARMLESS_DEFECTS)
def test_harmless_defect_changes_no_pixel(name):
    image = decode_image(HARMLESS_DEFECTS[name])
    np.testing.assert_array_equal(image.grey, simplejpeg.decode_jpeg(JPEG, "GRAY")[..., 0])
    np.testing.assert_array_equal(image.rgb, simplejpeg.decode_jpeg(JPEG))


@pytest.mark.parametrize("name", CORRUPT)
def test_corrupt_file_is_rejected_with_the_reason(name):
    content, reason = CORRUPT[name]
    with pytest.raises(BadImageError, match=reason):
        decode_image(content)


@given(st.sampled_from(sorted(VALID)), st.integers(0, 700), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupt_header_gives_an_image_or_bad_image_error(name, offset, garbage):
    content = VALID[name][:offset] + garbage + VALID[name][offset + len(garbage) :]
    try:
        image = decode_image(content, 64)
    except BadImageError:
        return
    assert image.rgb.shape == (*image.grey.shape, 3)


@pytest.mark.parametrize(("file_format", "endian"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", "<")])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, file_format, endian):
    content = encode_image(PHOTO, file_format, exif=build_exif(orientation, endian))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    image = decode_image(content)
    assert compute_mean_error(image.rgb, np.asarray(upright)) < 1
    assert compute_mean_error(image.grey, np.asarray(upright.convert("L"))) < 1


@pytest.mark.parametrize("content", [JPEG, PNG], ids=["jpeg", "png"])
@pytest.mark.parametrize(
    ("max_side", "size"), [(500, (200, 152)), (150, (150, 114)), (90, (90, 68)), (25, (25, 19))]
)
def test_only_images_over_max_side_are_shrunk(content, max_side, size):
    image = decode_image(content, max_side)
    assert compute_mean_error(image.grey, cv2.resize(GREY, size, interpolation=cv2.INTER_AREA)) < 2
    assert image.rgb.shape == (*image.grey.shape, 3)


@pytest.mark.parametrize(("size", "shape"), [((1, 1), (1, 1)), ((2, 3000), (100, 1))])
def test_extreme_shapes_keep_at_least_one_pixel(size, shape):
    image = decode_image(encode_image(PHOTO.resize(size)), 100).mirror()
    assert (image.grey.shape, image.rgb.shape) == (shape, (*shape, 3))


@pytest.mark.parametrize("side", [10_000, 30_000])
def test_too_many_pixels_are_rejected_from_the_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    with pytest.raises(BadImageError, match="too large"):
        decode_image(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])
    with pytest.raises(BadImageError, match="too large"):
        decode_image(overwrite_bytes(JPEG, b"\xff\xc0", 5, struct.pack(">HH", 2 * side, 2 * side)))


def test_mirror_flips_both_planes():
    mirror = DecodedImage.from_array(RGB).mirror()
    np.testing.assert_array_equal(mirror.rgb, RGB[:, ::-1])
    assert compute_mean_error(mirror.grey, GREY[:, ::-1]) < 0.1


@pytest.mark.parametrize(
    "image", [None, 3, {}, [[1], [2, 3]], RGB.astype(str), RGB.T, RGB[:0], RGB[None], b"text"]
)
def test_other_types_and_shapes_raise_dfisher_error(image):
    with pytest.raises(DfisherError):
        load_image(image, 512)


def build_drawing(ink):
    """Return RGBA line art whose transparent pixels hold the ink's colour too, and its alpha."""
    alpha = cv2.circle(np.zeros((60, 80), np.uint8), (40, 30), 20, 255, 2, cv2.LINE_AA)
    return np.dstack([np.full((60, 80, 3), ink, np.uint8), alpha]), alpha[..., None] / 255


@pytest.mark.parametrize(
    ("ink", "background"), [((0, 0, 0), 255), ((200, 0, 0), 255), (255, 0), ((255, 255, 0), 0)]
)
def test_transparency_is_composited_over_a_contrasting_background(ink, background):
    rgba, opacity = build_drawing(ink)
    drawing, expected = Image.fromarray(rgba), rgba[..., :3] * opacity + background * (1 - opacity)
    deep_png = cv2.imencode(".png", rgba[..., [2, 1, 0, 3]] * np.uint16(257))[1].tobytes()
    files = [encode_image(drawing, file_format) for file_format in ("PNG", "TIFF")]
    for image in rgba, rgba / 255, drawing, deep_png, *files:
        np.testing.assert_allclose(load_image(image, 512).rgb, expected, atol=1)


@pytest.mark.parametrize(("mode", "file_format"), [("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF")])
def test_grey_alpha_and_transparent_palette_entries_are_composited(mode, file_format):
    rgba, opacity = build_drawing(0)
    rgba[..., 3] = 255 * (is_ink := opacity[..., 0] > 0.5)
    content = encode_image(Image.fromarray(rgba).convert(mode), file_format)
    np.testing.assert_array_equal(decode_image(content).grey, 255 * ~is_ink)


def test_light_fill_with_a_dark_outline_stays_on_white():
    rgba = cv2.circle(np.zeros((60, 80, 4), np.uint8), (40, 30), 25, (255,) * 4, -1)
    cv2.circle(rgba, (40, 30), 25, (0, 0, 0, 255))
    assert load_image(rgba, 512).grey[[0, 5, 30], 40].tolist() == [255, 0, 255]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("expected", [GREY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_file_is_scaled_by_the_depth_of_its_values(bits, expected, suffix):
    pixels = np.rint(expected * ((2**bits - 1) / 255)).astype(np.uint16)
    pixels[0, 0] = 65535  # a hot pixel
    content = cv2.imencode(suffix, np.atleast_3d(pixels)[..., ::-1])[1].tobytes()
    for image in decode_image(content), load_image(pixels, 512):
        np.testing.assert_array_equal(
            (image.rgb if expected is RGB else image.grey)[1:], expected[1:]
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expected", [GREY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("white", [1, 255])
def test_float_tiff_keeps_its_nominal_range_despite_outliers(white, expected, dtype):
    pixels = (expected * (white / 255)).astype(dtype)
    pixels.flat[:4] = 1.02 * white, 1e6, np.nan, -np.inf
    image = decode_image(cv2.imencode(".tif", np.atleast_3d(pixels)[..., ::-1])[1].tobytes())
    np.testing.assert_array_equal((image.rgb if expected is RGB else image.grey)[1:], expected[1:])


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1, 1, "f4"),
        (0, 1e-3, "f4"),
        (0, 5, "f2"),
        (290, 310, "f8"),
        (-1000, 3000, "i2"),
        (29000, 30000, "u2"),
        (0, 10**6, "i4"),
    ],
)
def test_values_that_fit_no_nominal_range_are_stretched(low, high, dtype):
    expected = cv2.normalize(GREY, None, -40, 300, cv2.NORM_MINMAX)
    pixels = (low + expected / 255 * (high - low)).astype(dtype)
    np.testing.assert_allclose(load_image(pixels, 512).grey, expected, atol=1)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
def test_file_pillow_image_and_array_agree_after_exif_rotation(file_format, tmp_path):
    pillow_heif.register_heif_opener()
    path, sideways = tmp_path / "image", PHOTO.transpose(Image.Transpose.ROTATE_90)
    path.write_bytes(encode_image(sideways, file_format, exif=build_exif(6).tobytes()))
    with Image.open(path) as opened:
        for image in path, opened, RGB:
            assert compute_mean_error(load_image(image, 512).grey, GREY) < 3


def test_exif_rotation_applies_to_16_bit_colour():
    sideways = np.rot90(RGB)[..., ::-1] * np.uint16(257)
    png = cv2.imencode(".png", sideways)[1].tobytes()
    chunk = b"eXIf" + build_exif(6).tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    np.testing.assert_array_equal(decode_image(png[:33] + chunk + png[33:]).rgb, RGB)


@pytest.mark.parametrize("file_format", ["HEIF", "AVIF"], ids=["hevc", "av1"])
def test_heic_files_are_listed_and_decoded(file_format, tmp_path):
    pillow_heif.register_heif_opener()
    (tmp_path / "IMG_1.HEIC").write_bytes(content := encode_image(PHOTO, file_format))
    [image] = load_listed_images(list_source(tmp_path, labelled=False).images, 512)
    assert compute_mean_error(image.rgb, RGB) < 7
    with pytest.raises(BadImageError):
        decode_image(content[: len(content) // 2])
