"""What a model learned: importances at held-out rows, and SHAP maps."""
