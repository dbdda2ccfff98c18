"""What all transforms share: the model's parts, the probe, the proof and deferred tensors."""
