"""Feature attribution for trained models, computed on held-out samples."""
