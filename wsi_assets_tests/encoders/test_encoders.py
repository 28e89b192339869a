import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

from wsi_assets.encoders.catalog import ENCODERS, EncoderSpec
from wsi_assets.encoders.feeding import encode_patches
from wsi_assets.encoders.network import TorchEncoder
from wsi_assets.encoders.running import load_encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import StudyError
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.slides.test_geometry import patches_of
from wsi_assets_tests.support.studies import write_slide


def in_pytorch(spec, weights):
    return TorchEncoder(*resolve(spec, weights), "float32", streams=1)


def test_the_default_encoder_is_torchvisions_resnet50_cut_after_stage_3(tmp_path):
    torch.manual_seed(0)
    resnet = torchvision.models.resnet50().eval()
    save_file(resnet.state_dict(), tmp_path / "weights.safetensors")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 256, 256, 3), np.uint8)
    image = torchvision.transforms.functional.to_tensor(pixels[0])
    image = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(image)
    with torch.no_grad():
        expected = torch.nn.Sequential(*list(resnet.children())[:7])(image[None]).mean(dim=(2, 3))
    features = in_pytorch(ENCODERS["resnet50_a1"], tmp_path / "weights.safetensors")(pixels)
    assert features.shape == (1, 1024)
    np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-3)


def test_streaming_through_onnx_equals_pytorch_patch_for_patch(tmp_path, tiny_weights):
    spec = EncoderSpec(architecture="test_resnet", input_px=64)
    bag, _ = patches_of(write_slide(tmp_path / "a.tiff"))
    with open_slide(tmp_path / "a.tiff") as slide:
        streamed = np.concatenate(list(encode_patches(slide, bag, load_encoder(spec, tiny_weights, cores=3), cores=3)))
        expected = in_pytorch(spec, tiny_weights)(np.stack([bag.read(slide, i, size_px=64) for i in range(len(bag))]))
    assert np.abs(expected - expected[::-1]).max() > 1e-3
    np.testing.assert_allclose(streamed, expected, atol=1e-5)


def test_weights_of_another_architecture_are_refused(tiny_weights):
    with pytest.raises(StudyError, match="does not load into the architecture resnet18"):
        in_pytorch(EncoderSpec(architecture="resnet18"), tiny_weights)
