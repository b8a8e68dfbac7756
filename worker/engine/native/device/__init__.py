"""Running a step on the device, or on several."""
