"""Record a training step, prove the recording, and replay it for as long as it holds."""
