"""The default model: a network, a forest, and kriging of what they leave."""
