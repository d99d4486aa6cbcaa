"""One file for each family. launcher.models.registry lists them."""
