"""Put a pretrained network's embedding beside the descriptors, to find photos of similar things.

pip install timm
python examples/images_with_model.py PHOTOS   # downloads ResNet-18, 47 MB, from Hugging Face
"""

import sys

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

from fusedindex import FusedIndex, Images

model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@torch.no_grad()
def embed_image(path):
    with Image.open(path) as image:
        return model(prepare(ImageOps.exif_transpose(image).convert("RGB"))[None])[0].numpy()


photos = Images(sys.argv[1])
features = {**photos, "resnet": np.stack([embed_image(path) for path in photos.metadata["file"]])}

index = FusedIndex().train(features)
index.add(features, photos.ids, photos.metadata)
index.save("images.fidx", overwrite=True)

print("Copies:", *index.duplicates(), sep="\n  ")
print(f"Most like {photos.ids[0]}:", *index.neighbors(photos.ids[:1], k=5).ids[0], sep="\n  ")
