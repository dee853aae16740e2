"""A snippet shows images, and its result has them."""

import base64
import io

import pytest
from pydantic_ai.messages import BinaryContent

from sandbox import Image, Limits, Sandbox
from tests.images import MB, SIGNATURES, block, data_of, png


@pytest.fixture
async def box(language):
    async with Sandbox(language, functions={"png": png}) as box:
        yield box


@pytest.mark.parametrize("media_type", SIGNATURES)
async def test_shown_bytes_get_the_type_of_their_signature_and_belong_to_one_run(box, media_type):
    data = SIGNATURES[media_type] + b"pixels"
    result = await box.run("show(x)", inputs={"x": data})
    assert (result.error, result.images) == (None, [Image(data, media_type)])
    assert (await box.run("1")).images == []


@pytest.mark.parametrize(
    "given",
    [
        block(png()),
        block(png()) | {"mimeType": "image/jpeg"},
        {"type": "resource", "resource": {"blob": block(png())["data"], "mime_type": "image/png"}},
        BinaryContent(png(), media_type="image/png"),
        Image(png(), "image/png"),
    ],
    ids=["MCP's block", "a wrong type", "MCP's resource", "BinaryContent", "Image"],
)
async def test_show_takes_an_image_that_a_function_gave(language, given):
    async with Sandbox(language, functions={"shot": lambda: given}) as box:
        assert (await box.run("show(shot())")).images == [Image(png(), "image/png")]


@pytest.mark.parametrize(
    "wrong", ["chart.png", 1, b"\xffnot an image", b"<svg/>", block(b"hi"), {"resource": 1}, [1]]
)
async def test_show_says_what_it_takes(box, wrong):
    result = await box.run("show(x)", inputs={"x": wrong})
    assert (
        "show takes one image, PDF, recording or video: the bytes of a file" in result.error.message
    )
    assert (result.error.line, result.images) == (1, [])


@pytest.mark.parametrize("encode", [base64.encodebytes, base64.urlsafe_b64encode])
@pytest.mark.parametrize("size", [MB - 1, MB, MB + 1])
async def test_long_base64_is_read_whole_in_each_of_its_forms(lua, encode, size):
    record = {"data": encode(png(0, size)).decode(), "media_type": "image/png"}
    assert data_of(await lua.run("show(x)", inputs={"x": record})) == [png(0, size)]


async def test_images_outlive_an_error_and_a_kill(language, pick):
    async with Sandbox(language, functions={"png": png}, limits=Limits(timeout=0.5)) as box:
        failed = await box.run("show(png(1))\nmissing()")
        killed = await box.run("show(png(2))\n" + pick("while true do end", "while True: pass"))
    assert (failed.error.kind, data_of(failed)) == ("runtime", [png(1)])
    assert (killed.error.kind, data_of(killed)) == ("timeout", [png(2)])


@pytest.mark.parametrize(
    ("size", "kept", "problem"),
    [
        (100, 20, "the limit is 20 images"),
        (5 * MB, 4, "the limit is 20 MB of images in all"),
        (5 * MB + 1, 0, "it has 5,242,881 bytes, and the limit is 5 MB"),
    ],
)
async def test_an_image_past_a_limit_is_an_error_and_the_rest_are_kept(
    box, pick, size, kept, problem
):
    loop = pick("for n = 0, 99 do show(png(n, size)) end", "for n in range(99): show(png(n, size))")
    result = await box.run(loop, inputs={"size": size})
    assert problem in result.error.message
    assert data_of(result) == [png(n, size) for n in range(kept)]


async def test_a_function_or_a_variable_named_show_wins(language):
    async with Sandbox(language, functions={"show": lambda x: x + 1}) as box:
        assert (await box.run("show(1)")).value == 2
    async with Sandbox(language) as box:
        assert (await box.run("show = 5")).assigned == ["show"]
        assert (await box.run("show")).value == 5


async def test_a_result_is_printed_without_the_bytes_of_its_images(box):
    assert "images=[<image/png, 9,000 bytes>]" in repr(await box.run("show(png(0, 9000))"))


@pytest.fixture
def opened():
    pillow = pytest.importorskip("PIL.Image")
    return lambda image: pillow.open(io.BytesIO(image.data))


async def test_a_function_can_return_a_pil_image(language, opened):
    import PIL.Image

    def photo() -> PIL.Image.Image:
        return PIL.Image.new("RGB", (3, 2), "red")

    async with Sandbox(language, functions={"photo": photo}) as box:
        [image] = (await box.run("show(photo())")).images
    assert (opened(image).size, opened(image).getpixel((0, 0))) == ((3, 2), (255, 0, 0))


@pytest.fixture
async def plots():
    pytest.importorskip("matplotlib")
    async with Sandbox("python", allow_imports=["matplotlib", "PIL"]) as box:
        setup = """
import io, matplotlib, matplotlib.pyplot as plt
from PIL import Image
def figure(colour):
    fig = plt.figure(figsize=(1, 1))
    fig.add_subplot(facecolor=colour, xticks=[], yticks=[])
    return fig
"""
        assert (await box.run(setup)).error is None
        yield box


RED, BLUE = (255, 0, 0), (0, 0, 255)
DRAWINGS = {
    "figure('red'); figure('blue'); plt.show()": [RED, BLUE],
    "figure('red'); plt.show(); figure('blue'); plt.show(); plt.show()": [RED, BLUE],
    "matplotlib.use('Agg'); figure('red'); plt.show(block=False)": [RED],
    "matplotlib.use('svg'); figure('red'); plt.show()": [RED],
    "figure('red').show()": [RED],
    "figure('red')": [RED],
    "figure('red').axes[0]": [RED],
    "fig = figure('red'); plt.show(); fig": [RED],
    "fig = figure('red'); {'a': (fig, fig.axes), 'b': figure('blue')}": [RED, BLUE],
    "fig = figure('red'); show(fig); fig.axes[0].set_facecolor('blue'); fig": [RED, BLUE],
    "file = io.BytesIO(); figure('red').savefig(file); plt.close(); show(file)": [RED],
    "fig = figure('red')": [RED],
    "Image.new('RGB', (4, 4), 'blue')": [BLUE],
    "show(Image.new('CMYK', (4, 4), (0, 255, 255, 0)))": [RED],
    "show = None; figure('red'); plt.show()": [RED],
}


@pytest.mark.parametrize(("snippet", "colours"), DRAWINGS.items())
async def test_figures_and_pil_images_come_out_as_png(plots, opened, snippet, colours):
    result = await plots.run(snippet)
    assert (result.error, result.output) == (None, "")
    images = [opened(image) for image in result.images]
    assert [i.convert("RGB").getpixel((i.width // 2, i.height // 2)) for i in images] == colours
    assert {image.format for image in images} <= {"PNG"}


async def test_a_figure_that_was_the_value_can_still_be_drawn_on(plots):
    assert (await plots.run("(fig := figure('red'))")).value == "<Figure size 100x100 with 1 Axes>"
    assert (await plots.run("plt.figure(fig); len(plt.gcf().axes)")).value == 1


async def test_a_value_whose_image_is_too_large_is_no_error_and_the_output_says_so(plots):
    noise = "import random; Image.frombytes('L', (2400, 2400), random.randbytes(2400**2))"
    result = await plots.run(noise)
    assert (result.error, result.images) == (None, [])
    assert "was not shown" in result.output and "the limit is 5 MB" in result.output
