"""One file for each family. launcher.models.registry finds them."""
