"""Adapters that come and go while the engine serves: on the disk, and on the device."""
