"""Until the training modules import it from settings.py."""

from launcher.backends.ascend.settings import Settings as Settings
