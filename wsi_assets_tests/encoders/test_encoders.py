import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

from wsi_assets.encoders.catalog import ENCODERS, EncoderSpec
from wsi_assets.encoders.loading import load_encoder
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.onnx_encoder import OnnxEncoder
from wsi_assets.encoders.streaming import encode_patches
from wsi_assets.encoders.torch_encoder import TorchEncoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import StudyError
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.synthetic import draw_patches
from wsi_assets_tests.slides.test_geometry import patches_of
from wsi_assets_tests.support.studies import write_slide

CPU = torch.device("cpu")


def test_the_default_encoder_is_torchvisions_resnet50_cut_after_stage_3(tmp_path):
    torch.manual_seed(0)
    resnet = torchvision.models.resnet50().eval()
    save_file(resnet.state_dict(), tmp_path / "weights.safetensors")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 256, 256, 3), np.uint8)
    image = torchvision.transforms.functional.to_tensor(pixels[0])
    image = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(image)
    with torch.no_grad():
        expected = torch.nn.Sequential(*list(resnet.children())[:7])(image[None]).mean(dim=(2, 3))
    features = TorchEncoder(*resolve(ENCODERS["resnet50_a1"], tmp_path / "weights.safetensors"), [CPU])(pixels)
    assert features.shape == (1, 1024)
    np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-3)


def test_streaming_through_onnx_equals_pytorch_patch_for_patch(tmp_path, tiny_weights):
    resolved = resolve(EncoderSpec(architecture="test_resnet", input_px=64), tiny_weights)
    bag, _ = patches_of(write_slide(tmp_path / "a.tiff"))
    with open_slide(tmp_path / "a.tiff") as slide:
        streamed = np.concatenate(list(encode_patches(slide, bag, OnnxEncoder(*resolved, cores=3), cores=3)))
        expected = TorchEncoder(*resolved, [CPU])(np.stack([bag.read(slide, i, size_px=64) for i in range(len(bag))]))
    assert np.abs(expected - expected[::-1]).max() > 1e-3
    np.testing.assert_allclose(streamed, expected, atol=1e-5)


def test_weights_of_another_architecture_are_refused(tiny_weights):
    with pytest.raises(StudyError, match="does not load into the architecture resnet18"):
        TorchEncoder(*resolve(EncoderSpec(architecture="resnet18"), tiny_weights), [CPU])


def test_a_batch_that_does_not_fit_is_halved_until_it_does(tiny_weights, monkeypatch):
    encoder = TorchEncoder(*resolve(EncoderSpec(architecture="test_resnet", input_px=64), tiny_weights), [CPU, CPU])
    pixels, sizes, forward = draw_patches(12, 64), [], PatchNetwork.forward
    expected = encoder(pixels)

    def with_room_for_four(network, batch):
        sizes.append(len(batch))
        if len(batch) > 4:
            raise torch.OutOfMemoryError
        return forward(network, batch)

    monkeypatch.setattr(PatchNetwork, "forward", with_room_for_four)
    for _ in range(2):
        np.testing.assert_allclose(encoder(pixels), expected, atol=1e-5)
    assert sizes == [12, 6] + [3] * 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
def test_every_gpu_agrees_with_the_cpu(tiny_weights):
    spec, pixels = EncoderSpec(architecture="test_resnet", input_px=64), draw_patches(12, 64)
    on_gpus, expected = load_encoder(spec, tiny_weights, cores=1), TorchEncoder(*resolve(spec, tiny_weights), [CPU])
    for _ in range(on_gpus.streams):
        np.testing.assert_allclose(on_gpus(pixels), expected(pixels), rtol=0.02, atol=0.02)
