"""Tables, figures and brain maps of feature importance."""
