"""From a fitted model's predictions to the bands of a map."""
