"""The parts of the model families that import torch. They are imported on first use, since torch is slow to load.

`network` and `perceptron` define the networks from `layers`, and `training` trains either. `engine` predicts with
trained convolutional networks, and `inspectors` serves the importance methods.

A map would be slow if each cell's patch went through the network alone. Three modules get the same numbers faster:
`folding` merges layers, `shared_features` convolves once for all overlapping patches, and `dense` runs both on a tile.
"""
