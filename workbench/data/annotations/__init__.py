"""Ground truth of detectors, segmenters, pose models and image-to-image models."""
