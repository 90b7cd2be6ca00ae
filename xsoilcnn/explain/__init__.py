"""What a model learned: importances at held-out rows, and SHAP maps.

`methods.importance` is the way in. It builds an `ImportanceRunner` (`runner`), which chooses and checks the rows
(`loading`) and hands them out in batches (`data`). A `Method` measures on those and returns an `Importance`
(`results`). To add a method, subclass `Method` and list it in `methods.METHODS`.
"""
