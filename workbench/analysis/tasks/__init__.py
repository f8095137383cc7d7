"""What a model's outputs mean: its task, and the decoders of boxes, masks and keypoints."""
