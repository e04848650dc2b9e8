"""What one rank does with a step: its share of the model, its graphs and its sampling."""
