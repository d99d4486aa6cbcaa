"""Until `launcher.backends.load_backend` calls the device."""

from launcher.backends.ascend.device import load as load
