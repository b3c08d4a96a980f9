import numpy as np
import pytest
import torch
from PIL import Image

from batchwell.client import connect
from batchwell.server import serve
from tests.client.frameworks import situations
from tests.client.frameworks.frameworks import recipes
from tests.client.model import first_epochs
from tests.markdown import Reader

pytestmark = [pytest.mark.filterwarnings("error:::batchwell"), pytest.mark.usefixtures("here")]


@pytest.fixture(scope="module")
def pictures():
    generator = np.random.default_rng(0)
    image = generator.integers(0, [[[50]], [[100]], [[200]]], (1500, 3, 16, 16), np.uint8)
    ms = generator.random((40, 8, 16, 16), np.float32)
    gt = ms.repeat(4, -1).repeat(4, -2)
    datasets = {
        "photos": {"image": image, "label": np.arange(1500), "mask": image[:, 0]},
        "pan": {"ms": ms, "gt": gt, "pan": gt[:, :1]},
    }
    with serve(datasets) as server:
        yield server.address


class OnlyDlpack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_a_matlab_file_and_the_same_arrays_in_memory():
    situations.pansharpening(OnlyDlpack)


def test_files_as_tensors():
    assert situations.files_as_tensors() != "wire"


def test_a_flat_folder_of_images():
    situations.flat_folder_of_images()


def test_a_kaggle_folder_through_to_a_submission(here):
    colours = {"bird": (255, 0, 0), "cat": (0, 255, 0), "dog": (0, 0, 255)}
    generator = np.random.default_rng(0)
    truth = {f"{number:04}": generator.choice(list(colours)) for number in generator.permutation(80)}
    ids = {"train": list(truth)[:60], "test": list(truth)[60:]}
    for part, names in ids.items():
        (here / part).mkdir()
        for name in names:
            Image.new("RGB", (40, 33 + int(name)), colours[truth[name]]).save(f"{part}/{name}.jpg")
    (here / "labels.csv").write_text("id,label\n" + "".join(f"{name},{truth[name]}\n" for name in ids["train"]))

    heading = "A Kaggle folder with its table"
    with situations.served_as_told(heading):
        recipes(device=situations.DEVICE, epochs=10).run(heading)
    lines = (here / "submission.csv").read_text().splitlines()
    assert lines == ["id,label", *(f"{name},{truth[name]}" for name in sorted(ids["test"]))]


def test_segmentation(here):
    (here / "images").mkdir()
    (here / "masks").mkdir()
    for number, ids in enumerate(np.random.default_rng(0).integers(0, 4, (16, 64, 64), np.uint8)):
        Image.fromarray(ids * 80).convert("RGB").save(f"images/{number}.png")
        mask = Image.fromarray(ids)
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128])
        mask.save(f"masks/{number:03}_mask.png")

    with situations.served_as_told("Segmentation"):
        reader = recipes(model=torch.nn.Conv2d(3, 4, 1).to(situations.DEVICE)).run("Segmentation")
    assert (reader.masks.shape, reader.masks.dtype) == ((16, 48, 48), torch.int64)
    assert torch.equal((reader.images[:, 0] * 255).round(), reader.masks * 80.0)
    assert reader.masks.unique().tolist() == [0, 1, 2, 3]


def test_a_nested_class():
    situations.cameras()


def test_laser_scans_behind_workers():
    assert situations.laser_scans() != "wire"


@pytest.mark.parametrize("stop", [1, 4, 6])
def test_training_by_steps(address, stop):
    data, seen = connect(address, "small"), []
    reader = recipes(data=data, checkpoint={}, train_step=lambda x, y: seen.extend(y.tolist()))
    for steps in (stop, 12):
        reader.run("Training by steps, without end", steps=steps)
    assert seen == first_epochs(data.rows, 3)


def test_mean_and_deviation(pictures):
    reader = recipes(train=connect(pictures, "photos")).run("A field's mean and deviation")
    deviation, mean = torch.std_mean(torch.cat([x for x, _ in reader.loader]).cpu(), (0, 2, 3))
    torch.testing.assert_close(mean, torch.zeros(3))
    torch.testing.assert_close(deviation, torch.ones(3))


def test_augmentation(pictures):
    photos = connect(pictures, "photos")
    page = Reader("docs/augmentation.md", data=photos)
    images, labels = next(iter(page.run("Augmentation").loader))
    assert (images.shape, images.dtype, labels.shape) == ((256, 3, 16, 16), torch.float32, (256,))
    is_black = torch.isclose(images[:, 2], torch.tensor(-0.45 / 0.26))
    assert 0.2 < is_black.float().mean() < 0.3  # a shift of 20/9 pixels on average, on each axis

    batch = next(iter(page.run("Several images, and masks", data=connect(pictures, "pan")).loader))
    assert batch.ms.shape == (32, 8, 8, 8)
    assert torch.equal(batch.gt, batch.ms.repeat_interleave(4, -1).repeat_interleave(4, -2))
    assert torch.equal(batch.pan, batch.gt[:, :1])

    images, masks = next(iter(page.run("In a function of your own", data=photos).loader))
    is_padding, is_cut = masks == 255, (images == 0).all(1)
    assert is_padding.any()
    assert is_cut.flatten(1).any(1).all()
    assert ((images[:, 0] == masks) | is_padding | is_cut).all()


def test_tensordict_and_numpy_share_a_batchs_memory(small):
    reader = recipes(data=small).run("TensorDict, NumPy and CuPy")
    assert reader.tensors.batch_size == (1000 % 256,)
    assert reader.tensors[5]["y"] == reader.batch.y[5]
    assert reader.tensors["x"].data_ptr() == reader.array.ctypes.data == reader.batch.x.data_ptr()
    assert np.array_equal(reader.array[:, 0], reader.batch.y.numpy() * 4)


def test_pairs_of_batches(address):
    steps = []
    recipes(data=connect(address, "small"), train_step=lambda *batch: steps.append(batch)).run("Pairs of batches")
    _, first, second = (torch.cat(column).tolist() for column in zip(*steps, strict=True))
    assert first + second == first_epochs(1000, 2)
