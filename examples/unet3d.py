"""Trains a small 3-D U-Net on what `recordmill patches` wrote.

Usage: python examples/unet3d.py DATASET [STEPS]. Each side of a patch must be a multiple of 4.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import recordmill


def block(tensor, filters):
    for _ in range(2):
        tensor = layers.Conv3D(filters, 3, padding="same", activation="relu")(tensor)
    return tensor


def unet(shape, classes, mean, std):
    image = keras.Input(shape)
    tensor, skips = layers.Normalization(mean=mean, variance=np.square(std))(image), []
    for filters in (8, 16):
        skips.append(block(tensor, filters))
        tensor = layers.MaxPooling3D()(skips[-1])
    tensor = block(tensor, 32)
    for skip in reversed(skips):
        tensor = block(layers.Concatenate()([layers.UpSampling3D()(tensor), skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv3D(classes, 1)(tensor))


def train(folder, steps=100):
    """Returns the loss of each fifth of the steps."""
    manifest = json.loads(Path(folder, ".recordmill/patches.manifest.json").read_text())
    tables = manifest["details"]["tables"]
    mean, std = ([row[key] for row in tables["channels"]] for key in ("mean", "std"))
    classes = 1 + max(row["class"] for row in tables["classes"])

    batches = recordmill.load(folder, "train", batch_size=2, epochs=None).map(
        lambda batch: (tf.cast(batch["image"], "float32"), batch["mask"][..., 0])
    )
    model = unet(manifest["features"]["image"]["shape"], classes, mean, std)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model.fit(batches, epochs=5, steps_per_epoch=max(steps // 5, 1)).history["loss"]


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
