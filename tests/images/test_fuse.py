"""Whole transforms under ``fuse``: random ones, unknown steps, changes, threads and pickles."""

import copy
import io
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import torchfedshard as tfs
from torchfedshard import _native

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)


def usual(v=v1):
    floats = [v1.ToTensor()] if v is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    moves = [v.RandomCrop(16, 4), v.RandomHorizontalFlip()]
    return v.Compose([*moves, *floats, v.Normalize(list(MEAN), STD)])


def draws_from_all(image):
    torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002
    return image


def random_step(rng, v, depth=0):
    """Return any step that keeps the kind of its image. It need not fit the image."""
    size = rng.randint(4, 30), rng.randint(4, 30)
    smooth = InterpolationMode(rng.choice(["nearest", "bilinear", "bicubic"]))
    mode = rng.choice(["constant", "edge", "reflect", "symmetric"])
    fill = rng.choice([0, 0, 77, (10, 20, 30)])
    makers = [
        lambda: v.Pad(rng.choice([2, (1, 3), (0, 1, 2, 9), -1]), fill, mode),
        lambda: v.RandomCrop(size, rng.choice([None, 4]), rng.random() < 0.8, fill, mode),
        lambda: v.CenterCrop(size),
        lambda: rng.choice([v.RandomHorizontalFlip, v.RandomVerticalFlip])(rng.random()),
        lambda: v.Resize(rng.choice([size, size[0]]), smooth),
        lambda: v.RandomResizedCrop(size, interpolation=smooth),
        lambda: v.ColorJitter(*(rng.choice([0, 0.4]) for _ in range(4))),
        lambda: rng.choice([v.Grayscale(1), v.Grayscale(3), v.RandomGrayscale(0.5)]),
        lambda: rng.choice([v.RandomInvert, v.RandomEqualize, v.RandomAutocontrast])(),
        lambda: rng.choice([v.RandomSolarize, v.RandomPosterize, v.RandomAdjustSharpness])(3),
        lambda: v.RandomRotation(50, smooth, rng.random() < 0.3, fill=fill),
        lambda: v.RandomAffine(20, (0.1, 0.2), (0.8, 1.3), 10, smooth, fill),
        lambda: rng.choice([v.RandAugment, v.AutoAugment, v.TrivialAugmentWide])(),
        lambda: rng.choice([v.GaussianBlur(3), v.Lambda(draws_from_all), draws_from_all]),
    ]
    if depth < 2 and rng.random() < 0.15:
        parts = [random_step(rng, v, depth + 1) for _ in range(rng.randint(1, 3))]
        return rng.choice([v.RandomApply, v.RandomChoice, v.Compose])(parts)
    return rng.choice(makers)()


def random_transform(rng, starts_with_pil):
    version = rng.choice([v1, v2])

    def v():
        return rng.choice([version] * 9 + [v1, v2])

    steps = [] if starts_with_pil or rng.random() < 0.5 else [v().ToPILImage()]
    if starts_with_pil or steps:
        steps += [random_step(rng, v()) for _ in range(rng.randrange(4))]
        if rng.random() < 0.15:
            return version.Compose(steps or [draws_from_all])
        steps += [rng.choice([v().ToTensor, v().ToTensor, v().PILToTensor, v2.ToImage])()]
    steps += [random_step(rng, v()) for _ in range(rng.choice([0, 0, 1, 2]))]
    dtype = rng.choice([*[torch.float32] * 6, torch.float64, torch.bfloat16])
    steps += [rng.choice([v().ConvertImageDtype(dtype), v2.ToDtype(dtype, scale=True)])]
    last = [v().Normalize([0.4], [0.3]), v().RandomErasing(value=rng.choice([0, 0.5, "random"]))]
    return version.Compose(steps + rng.sample([*last, v().GaussianBlur(3)], rng.randrange(4)))


def random_image(rng, noise, is_pil):
    mode = rng.choice(["RGB", "RGB", "RGB", "L", "L", "P", "RGBA", "1", "F"])
    image = noise(rng.randint(3, 50), rng.randint(3, 50), mode if is_pil or mode == "L" else "RGB")
    if is_pil:
        return image
    tensor = v1.functional.pil_to_tensor(image)
    kinds = [tensor, tensor.contiguous(), tensor / 255, tv_tensors.Image(tensor), tensor[0]]
    return rng.choice([*kinds, np.array(image), tv_tensors.Mask(tensor)])


@pytest.mark.parametrize("seed", range(250))
def test_random_transforms_equal_the_real_ones(seed, compare, noise):
    rng = random.Random(seed)
    is_pil = rng.random() < 0.7
    transform = random_transform(rng, is_pil)
    _native.set_simd_level(rng.randint(0, _native.best_simd_level()))
    try:
        images = [random_image(rng, noise, is_pil) for _ in range(3)]
        compare(transform, *images, seeds=2, native=False)
    finally:
        _native.set_simd_level(_native.best_simd_level())


def test_the_usual_transform(v, compare, noise, simd_level):
    compare(usual(v), noise(16, 16), noise(32, 45), noise(9, 300), seeds=5)


def test_arrays_and_floats_are_native(v, compare, noise):
    array = np.array(noise(20, 24))
    to_pil = v.Compose([v.ToPILImage(), v.RandomRotation(10), v.ToTensor()])
    floats = torch.rand(3, 20, 24)
    compare(to_pil, array, array[..., 0], floats, floats[0], torch.from_numpy(array[..., 0]))
    normalised = v.Compose([v.ToTensor(), v.RandomCrop(16, 2), v.Normalize([0.4], [0.3])])
    compare(normalised, array, array[..., 0], array / np.float32(7))
    compare(v.Compose([v.Pad(1, 2), v.Normalize(MEAN, STD), v.Pad(1, 3)]), floats)


def test_an_array_that_torch_refuses_still_raises(compare, noise):
    array = np.array(noise(5, 6))
    results = compare(v1.ToTensor(), array, array[..., ::-1], seeds=1, native=False)
    assert results[1] is ValueError


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_an_image_that_is_still_in_its_file(kind, mode, compare, noise, tmp_path):
    noise(20, 30, mode).save(tmp_path / "image", kind)
    transform = v1.Compose([v1.Resize(9), v1.ToTensor()])
    with Image.open(tmp_path / "image") as first, Image.open(tmp_path / "image") as second:
        assert torch.equal(tfs.fuse(transform)(first), transform(second))
        compare(transform, first)


def test_a_cut_file_raises_pillows_error(noise):
    file = io.BytesIO()
    noise(64, 64).save(file, "JPEG")
    with pytest.raises(OSError, match="truncated"):
        tfs.fuse(usual())(Image.open(io.BytesIO(file.getvalue()[:-900])))


def test_an_image_that_pillow_keeps_in_pieces(compare):
    image = Image.linear_gradient("L").resize((2500, 2000), Image.NEAREST).convert("RGB")
    compare(v1.Compose([v1.RandomResizedCrop(8, (0.01, 0.02)), v1.ToTensor()]), image)


def test_an_unknown_step_gets_what_it_would_have_got(v, noise):
    def note(image):
        details = image.stride() if isinstance(image, torch.Tensor) else (image.mode, image.info)
        seen.append((type(image), details))
        return image

    image, seen = noise(20, 20), []
    image.info["dpi"] = 72
    floats = v2.ToDtype(torch.float32, scale=True)
    steps = [
        v.Resize(17),
        note,
        v.RandomInvert(1),
        v2.ToImage(),
        floats,
        note,
        v.CenterCrop(9),
        note,
    ]
    transform = v.Compose([*steps, v.ToPILImage(), v.ToTensor(), v.Normalize(MEAN, STD), note])
    transform(image), tfs.fuse(transform)(image)
    assert seen[:4] == seen[4:]


def test_the_input_is_not_written_and_the_result_is_the_callers(noise):
    image = torch.ones(3, 8, 8, dtype=torch.uint8)
    tfs.fuse(v2.RandomHorizontalFlip(1))(image).zero_()
    assert image.all()
    original = noise(8, 8, "L")
    result = tfs.fuse(v1.RandomInvert(1))(original)
    result.putpixel((0, 0), 1)
    assert result.filter(ImageFilter.BLUR).size == (8, 8)
    assert original == noise(8, 8, "L")


def test_several_inputs_and_structures_go_to_the_real_transform(noise):
    transform, mask = usual(v2), tv_tensors.Mask(torch.rand(20, 20) < 0.5)
    for arguments in ((noise(20, 20), mask), ((noise(20, 20), mask),)):
        torch.manual_seed(0)
        ours = tfs.fuse(transform)(*arguments)
        torch.manual_seed(0)
        assert all(map(torch.equal, ours, transform(*arguments)))


CHANGES = {
    "appended": lambda transform: transform.transforms.append(torch.neg),
    "replaced": lambda transform: setattr(transform, "transforms", [v1.ToTensor()]),
    "probability": lambda transform: setattr(transform.transforms[1], "p", 1.0),
    "in a list": lambda transform: transform.transforms[-1].mean.reverse(),
    "in a tensor": lambda transform: transform.transforms[-1].std.mul_(2),
    "hook": lambda transform: transform.transforms[-1].register_forward_hook(lambda *it: -it[2]),
    "forward": lambda transform: setattr(transform.transforms[-1], "forward", torch.neg),
    "default dtype": lambda transform: torch.set_default_dtype(torch.float64),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("through_fused", [False, True])
def test_a_change_takes_effect_at_once(change, through_fused, compare, noise):
    transform, image = usual(), noise(20, 20)
    transform.transforms[-1].std = torch.tensor(STD)
    fused = tfs.fuse(v1.Compose([tfs.fuse(transform)]))
    before = compare(transform, image, fused=fused)
    try:
        CHANGES[change](tfs.fuse(transform) if through_fused else transform)
        for _ in range(2):
            after = compare(transform, image, fused=fused, native=False)
            repr(fused)  # This builds the changed transform, which a call may put off.
    finally:
        torch.set_default_dtype(torch.float32)
    assert not all(map(torch.equal, before, after))


def test_a_step_that_the_installed_version_does_otherwise_runs_as_the_real_one(
    monkeypatch, compare, noise
):
    monkeypatch.setattr(v1.functional, "hflip", v1.functional.vflip)
    # No other test has these settings, so they have not been compared before.
    transform = v1.Compose([v1.Resize(21), v1.RandomHorizontalFlip(0.4321), v1.ToTensor()])
    compare(transform, noise(30, 30), seeds=6, native=False)
    assert repr(tfs.fuse(transform)).splitlines()[1:-1] == [
        "    Resize: native",
        "    RandomHorizontalFlip: not native, as the installed version gives other pixels",
        "    ToTensor: native",
    ]


def test_the_first_call_draws_no_more_than_any_other(noise):
    transform = v1.RandomChoice([v1.RandomRotation(12.34), v1.RandomResizedCrop(13)])
    states = []
    for each in (tfs.fuse(transform), transform):
        torch.manual_seed(0), random.seed(0)
        each(noise(9, 9))
        states.append((torch.get_rng_state().tolist(), random.getstate()))
    assert states[0] == states[1]


def test_a_subclass_is_unknown(compare, noise):
    class RandomHorizontalFlip(v1.RandomHorizontalFlip):
        def forward(self, image):
            return image

    assert "unknown" in repr(tfs.fuse(RandomHorizontalFlip(1)))
    compare(RandomHorizontalFlip(1), noise(4, 4), native=False)


def test_repr_goes_by_the_images_that_came(noise):
    fused = tfs.fuse(v1.Compose([v1.Resize(8), v1.PILToTensor()]))
    assert "not native" not in repr(fused)
    fused(noise(9, 9, "P"))
    assert "Resize: not native, as it gets a PIL image of mode P" in repr(fused)
    on_tensors = tfs.fuse(v2.Compose([v2.ToImage(), v2.Resize(8)]))
    assert "Resize: not native, as it is native only on PIL images" in repr(on_tensors)


def test_pickles_and_copies(v, compare, noise):
    fused = tfs.fuse(transform := usual(v))
    fused(noise(16, 16))
    for other in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused), tfs.fuse(fused)):
        compare(transform, noise(16, 16), fused=other)


class Own(torch.utils.data.Dataset):
    def __init__(self, image, transform):
        self.image, self.transform = image, transform

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transform(self.image)


@pytest.mark.parametrize("workers", [0, 1])
def test_under_a_stock_loader(workers, noise):
    def epoch(transform):
        torch.manual_seed(0)
        return torch.cat(list(DataLoader(Own(noise(20, 20), transform), 4, num_workers=workers)))

    assert torch.equal(epoch(tfs.fuse(usual())), epoch(usual()))


def test_threads_share_a_fused_transform(noise):
    transform = v1.Compose([v1.Resize(100), v1.RandomInvert(1), v1.CenterCrop(90), v1.ToTensor()])
    images = [noise(side, 120) for side in range(80, 160)]
    with ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(tfs.fuse(transform), images))
    assert all(map(torch.equal, ours, map(transform, images)))


def test_inference_mode(compare, noise):
    fused = tfs.fuse(transform := usual())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.inference_mode()(fused), noise(16, 16)).result()
        pool.submit(compare, transform, noise(16, 16), fused=fused).result()


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="transform must be a function, not None"):
        tfs.fuse(None)


def test_neither_torchvision_nor_pillow_is_needed():
    code = """
import sys
sys.modules["PIL"] = sys.modules["torchvision"] = None
import torchfedshard as tfs
fused = tfs.fuse(abs)
assert fused(-1) == 1 and "abs: not native" in repr(fused)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
