"""The dual-branch convolutional network. Only `config` can be imported without loading torch."""
