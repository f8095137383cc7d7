"""Input preprocessing: arrays, images, normalization, labels and data sets."""
