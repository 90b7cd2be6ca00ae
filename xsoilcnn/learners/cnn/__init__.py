"""The dual-branch convolutional network. Importing `config` does not load torch."""
