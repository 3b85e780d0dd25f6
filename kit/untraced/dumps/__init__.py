"""PyTorch Flight Recorder's dumps."""
