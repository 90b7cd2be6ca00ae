"""What the CNN and the MLP share. Only `settings` and `schedule` can be imported without loading torch."""
