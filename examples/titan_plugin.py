"""TITAN and its patch encoder, CONCH v1.5. They need transformers, and access to MahmoodLab/TITAN on the hub.

This follows the authors' README, and has never run with their weights. It runs their code from the hub.
"""

import torch

import wsi_assets


def load_titan():
    from transformers import AutoModel

    return AutoModel.from_pretrained("MahmoodLab/TITAN", trust_remote_code=True)


@wsi_assets.register_encoder("conch_v15", input_px=448, patch_px=512)
def conch_v15():
    conch, _ = load_titan().return_conch()
    return conch


@wsi_assets.register_slide_encoder("titan", patch_encoder="conch_v15")
class Titan(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = load_titan()

    def forward(self, features, coords, patch_size_level0):
        return self.model.encode_slide_from_patch_features(features[None], coords[None], patch_size_level0)[0]
