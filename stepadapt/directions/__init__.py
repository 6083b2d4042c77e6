"""The directions of the ready-made optimizers. Each points downhill, at learning rate 1."""
