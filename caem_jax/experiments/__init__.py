"""The paper's studies, and the sweep that runs them."""
