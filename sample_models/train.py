# /// script
# requires-python = "==3.14.*"
# dependencies = ["tensorflow-cpu", "tf-keras", "pillow", "numpy<2.6"]  # or TensorFlow 2.22 fails
# ///
"""Train the sample MobileNet and convert it: `uv run sample_models/train.py`.

Then run describe.py, which needs Workbench and not TensorFlow, to add labels and normalisation.
"""

from pathlib import Path

import drawing
import numpy as np
import tensorflow as tf
import tf_keras as keras

HERE = Path(__file__).parent
IMAGE_COUNT = 24_000
EPOCHS = 5
BATCH = 32
CALIBRATION_IMAGE_COUNT = 300
# Expansion, channels, blocks and the first block's stride, as in the MobileNetV2 paper's table.
STAGES = [(1, 8, 1, 1), (4, 16, 2, 2), (4, 24, 2, 2), (4, 32, 2, 2), (4, 48, 2, 1)]


def add_batch_norm(x, name, relu=True):
    x = keras.layers.BatchNormalization(momentum=0.95, name=f"{name}_norm")(x)
    return keras.layers.ReLU(6.0, name=f"{name}_relu")(x) if relu else x


def add_conv(x, name, channels, kernel=1, stride=1, relu=True):
    layer = keras.layers.Conv2D(channels, kernel, stride, "same", use_bias=False, name=name)
    return add_batch_norm(layer(x), name, relu)


def add_inverted_residual(x, name, expansion, channels, stride):
    y = x if expansion == 1 else add_conv(x, f"{name}_expand", expansion * x.shape[-1])
    y = keras.layers.DepthwiseConv2D(3, stride, "same", use_bias=False, name=f"{name}_depthwise")(y)
    y = add_batch_norm(y, f"{name}_depthwise")
    y = add_conv(y, f"{name}_project", channels, relu=False)
    return keras.layers.Add(name=f"{name}_add")([x, y]) if x.shape[1:] == y.shape[1:] else y


def build_mobilenet(batch=None):
    image = keras.Input((drawing.SIZE, drawing.SIZE, 3), batch, name="picture")
    x = add_conv(image, "stem", 16, kernel=3, stride=2)
    blocks = [(t, c, 1 if i else s) for t, c, n, s in STAGES for i in range(n)]
    for number, block in enumerate(blocks):
        x = add_inverted_residual(x, f"block{number}", *block)
    x = keras.layers.GlobalAveragePooling2D(name="pool")(add_conv(x, "head", 192))
    x = keras.layers.Dense(len(drawing.LABELS), name="logits")(x)
    return keras.Model(image, keras.layers.Softmax(name="scores")(x), name="mobilenet")


def normalize_pixels(pixels):
    return tf.cast(pixels, tf.float32) / 127.5 - 1


def augment_batch(pixels, labels):
    # Neither mirroring nor the order of the colour channels changes an image's class.
    pixels = tf.gather(pixels, tf.random.shuffle(tf.range(3)), axis=-1)
    return tf.image.random_flip_left_right(normalize_pixels(pixels)), labels


def train(pixels, labels):
    model = build_mobilenet()
    steps = EPOCHS * IMAGE_COUNT // BATCH
    rate = keras.optimizers.schedules.CosineDecay(0.0, steps - 100, 0.0, None, 6e-3, 100)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.02)
    model.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"])
    order = tf.data.Dataset.range(IMAGE_COUNT).shuffle(IMAGE_COUNT).batch(BATCH)
    pixels, labels = tf.constant(pixels), tf.constant(labels)
    batches = order.map(
        lambda rows: augment_batch(tf.gather(pixels, rows), tf.gather(labels, rows))
    )
    model.fit(batches, epochs=EPOCHS, verbose=2)
    return model


def convert(trained, calibration=None):
    model = build_mobilenet(batch=1)
    model.set_weights(trained.get_weights())
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            [normalize_pixels(one[None])] for one in calibration
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def main():
    keras.utils.set_random_seed(0)
    first = drawing.FIRST_TRAINING
    pixels, labels = drawing.draw_many(range(first, first + IMAGE_COUNT))
    model = train(pixels, labels)
    (HERE / "mobilenet_float.tflite").write_bytes(convert(model))
    (HERE / "mobilenet.tflite").write_bytes(convert(model, pixels[:CALIBRATION_IMAGE_COUNT]))

    pixels, labels = drawing.draw_many(drawing.HELD_OUT)
    guesses = model.predict(normalize_pixels(pixels), verbose=0).argmax(axis=1)
    print(f"Held-out accuracy in Keras: {np.mean(guesses == labels):.2%}")


if __name__ == "__main__":
    main()
