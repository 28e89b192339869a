"""PRISM's slide encoder. It needs transformers, and access to paige-ai/Prism and paige-ai/Virchow on the hub.

This follows its model card, and has never run with its weights. It runs the authors' code from the hub.
"""

import torch

import wsi_assets


@wsi_assets.register_slide_encoder("prism", patch_encoder="virchow")
class Prism(torch.nn.Module):
    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained("paige-ai/Prism", trust_remote_code=True)

    def forward(self, features, coords, patch_size_level0):
        return self.model.slide_representations(features[None])["image_embedding"][0]
