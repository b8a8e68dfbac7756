"""From a job's text or messages to token ids."""
