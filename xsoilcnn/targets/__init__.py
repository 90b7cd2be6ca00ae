"""What is modelled: the kinds of target, their scales and their units."""
