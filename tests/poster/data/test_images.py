import numpy as np
import pytest
from PIL import Image

from market.base.errors import InputError
from node.poster.data import images

GREY = np.arange(0, 256, 4, np.uint8).reshape(8, 8)
PICTURE = Image.fromarray(GREY)


@pytest.fixture
def save(tmp_path):
    def save(name, image=PICTURE, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, bytes):
            path.write_bytes(image)
        else:
            image.save(path, **options)

    save("train/crème/0.png")
    save("train/ant/0.png")
    return save


def test_every_spelling_of_an_image_gives_its_pixels(load, save):
    for mode in ("LA", "P", "RGB", "RGBA"):
        save(f"train/ant/deeper/{mode}.PNG", PICTURE.convert(mode))
    save("train/ant/cmyk.tif", PICTURE.convert("CMYK"))
    save("train/ant/16 bits.png", Image.fromarray(GREY.astype(np.uint16) * 257))
    save("train/ant/wide.bmp", Image.fromarray(np.pad(GREY, ((0, 0), (3, 4)))))
    turned = Image.Exif()
    turned[0x0112] = 6
    save("train/cre\u0300me/turned.png", PICTURE.rotate(90), exif=turned)
    for stray in (".DS_Store", "ant/._0.png", "ant/Thumbs.db", "__MACOSX/a.png", "notes/a.txt"):
        save(f"train/{stray}", b"stray")
    examples = load("train")
    np.testing.assert_array_equal(examples.x, np.broadcast_to(GREY, (10, 3, 8, 8)), strict=True)
    assert (examples.classes, examples.y.tolist()) == (("ant", "crème"), [0] * 8 + [1] * 2)


def test_transparency_is_white(load, save):
    save("train/ant/0.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)))
    assert (load("train").x[0] == 255).all()


def test_sizes(load, save):
    save("train/ant/large.png", PICTURE.resize((40, 30)))
    assert load("train").x.shape == (3, 3, 8, 8)
    small = load("train", image_size=4)
    assert small.x[0, 0].tolist() == np.asarray(PICTURE.resize((4, 4), Image.BILINEAR)).tolist()
    assert small.examples.preprocessing["size"] == 4
    own = load("train", resize=lambda image: np.asarray(image)[:2, :5].transpose(2, 0, 1))
    assert own.x.shape == (3, 3, 2, 5)


def test_eval_folder_follows_the_training_folder(load, save):
    training = load("train", image_size=4)
    save("test/crème/0.png")
    held_out = load("test", like=training)
    assert (held_out.x.tolist(), held_out.y.tolist()) == (training.x[1:].tolist(), [1])
    save("test/bee/0.png")
    with pytest.raises(InputError, match="'bee' is not in the training data"):
        load("test", like=training)


def test_faults(load, save, tmp_path, monkeypatch):
    save("val/ant/0.png")
    with pytest.raises(InputError, match=r"its 'train' folder and \[data\] eval to its 'val'"):
        load(".")
    with pytest.raises(InputError, match="at least two classes"):
        load("val")
    with pytest.raises(InputError, match="a folder of images for each class"):
        load("val/ant")
    save("train/ant/cut.png", (tmp_path / "val/ant/0.png").read_bytes()[:-25])
    with pytest.raises(InputError, match=r"ant/cut\.png is damaged"):
        load("train")
    monkeypatch.setattr(images, "MAX_PIXELS", 63)
    with pytest.raises(InputError, match=r"ant/0\.png is over the limit of 63 pixels"):
        load("train")
